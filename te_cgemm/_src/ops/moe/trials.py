"""The operands on which `check` tries `moe`, with even and with lopsided routing. Every rank runs the whole oracle."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core.mesh import DP_AXIS, EP_AXIS, TPSP_AXIS
from te_cgemm._src.core.workload.base import Trial, Workload
from te_cgemm._src.core.workload.shapes import Router, Shapes
from te_cgemm._src.ops.moe import oracle

COUNTS = "total_recv_tokens"
_MARGIN = 1e-4  # A hundred times the rounding of float32 scores.
_AUX_LOSS_PER_TOKEN = 4.0  # Far more than is usual, so that an error in its gradient shows.
_FAVOUR = 4.0  # What lopsided routing adds to a logit. The logits' deviation is 1.
_MOST_DRAWS = 100


def aux_loss_coeff(shapes: Shapes) -> float:
    return _AUX_LOSS_PER_TOKEN * shapes.batch * shapes.sequence


def with_groups(router: Router) -> Router:
    """Return a router of DeepSeek-V3's kind, which keeps half of its groups if the numbers allow it."""
    experts, per_token = router.num_experts, router.num_experts_per_tok
    for groups in (4, 2):
        if experts % groups == 0 and groups // 2 <= per_token <= experts // 2:
            return Router(experts, per_token, "sigmoid", groups, groups // 2, 2.5)
    return Router(experts, per_token, "sigmoid", None, None, 2.5)


def make_trial(workload: Workload, lopsided: bool) -> Trial:
    """Return one trial. If its routing is lopsided, nearly all tokens want the first experts, and none the last."""
    operands = draw_operands(workload, lopsided)
    expected = _expected(workload, operands)

    def placed(name: str, whole: np.ndarray) -> jax.Array:
        spec = workload.fields[name].spec if name in workload.fields else ()
        sharding = jax.NamedSharding(workload.mesh, jax.P(*spec))
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    def pair(name: str, shard: jax.Shard) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(shard.data), np.asarray(expected[name])[shard.index]

    case = f"moe-{workload.shapes.router.score_function}-{'lopsided' if lopsided else 'even'}-{workload.dtype}"
    arguments = (
        {name: placed(name, whole) for name, whole in operands.items()},
        workload.cotangent.placed_on(workload.mesh),
    )
    return Trial(case, arguments, pair, exact=[COUNTS])


def draw_operands(workload: Workload, lopsided: bool) -> dict[str, np.ndarray]:
    """Return the operands. A token whose routing is a near-tie is drawn again, so that rounding changes no choice."""
    router = workload.shapes.router
    operands = {name: field.take() for name, field in workload.fields.items()}
    favour = np.zeros(router.num_experts, np.float32)
    if lopsided:
        favour[-1] = -3
        favour[: router.num_experts_per_tok] = 1
    if router.score_function == "softmax":
        operands["gate_kernel"][0] += (favour * _FAVOUR).astype(operands["x"].dtype)
    else:
        noise = np.random.default_rng(workload.seed).normal(0, 0.02, len(favour))
        operands["expert_bias"] = favour + noise.astype(np.float32)
    tokens = operands["x"].reshape(-1, workload.shapes.hidden)
    for draw in range(_MOST_DRAWS):
        if lopsided:
            tokens[:, 0] = 1
        is_close = _route(operands, router).margins < _MARGIN
        if not is_close.any():
            return operands
        redrawn = replace(workload.fields["x"], name=f"x{draw}", shape=tokens.shape)
        tokens[is_close] = redrawn.take([is_close])
    raise UsageError("At these sizes the router's scores are always tied. Raise --hidden-in.")


def _route(operands: Mapping[str, np.ndarray], router: Router) -> oracle.Routed:
    tokens = operands["x"].reshape(-1, operands["x"].shape[-1])
    return oracle.route(tokens, operands["gate_kernel"], operands.get("expert_bias"), router)


def _expected(workload: Workload, operands: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    shapes = workload.shapes
    expected = oracle.moe(operands, shapes.router, workload.cotangent.take(), aux_loss_coeff(shapes))
    dp, ep, tpsp = (workload.mesh.shape[axis] for axis in (DP_AXIS, EP_AXIS, TPSP_AXIS))
    is_chosen = _route(operands, shapes.router).is_chosen
    by_device = is_chosen.reshape(dp, shapes.batch // dp, tpsp, shapes.sequence // tpsp, ep, -1)
    received = by_device.sum((1, 3, 5))  # [dp, tpsp, ep]
    return expected | {COUNTS: received.transpose(0, 2, 1).reshape(-1, 1)}
