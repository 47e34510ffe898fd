"""What the backends share whose products are custom calls, into which XLA cannot see."""

from te_cgemm._src.compat.private import PrivateName
from te_cgemm._src.ops.linear.plan import Plan

_NEEDED = (PrivateName.CONCRETE_MESH, PrivateName.LOWERED_FOR_DEVICES)


def missing_from_jax() -> list[str]:
    """Return a reason for each private name that such a backend needs and this JAX lacks."""
    return [name.complaint for name in _NEEDED if not name.exists()]


def obstacles_to_custom_calls(plan: Plan) -> list[str]:
    if missing := missing_from_jax():
        return missing
    if plan.vmapped_axes:
        return [f"a vmap's dim is split over {min(plan.vmapped_axes)!r}; map that axis with shard_map"]
    return []
