"""The contract of a backend: what it computes on each device, and all that the rest of the library asks about it.

With t devices in the group, and the token dims flattened around the sequence:

| Value  | Shape on one device         |
|--------|-----------------------------|
| narrow | [outer, rows, hidden]       |
| wide   | [outer, t * rows, features] |
| weights | [contracted, produced]     |

A wide value is a tuple. One entry holds all tokens in order. Between the two GEMMs of an MLP the order does not
matter, so the ring leaves it as its t chunks, and the pipeline as its pieces.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from te_cgemm._src.backends.fences import after
from te_cgemm._src.backends.gemms import Gemms
from te_cgemm._src.backends.links import Links
from te_cgemm._src.backends.work import Sizes, Step
from te_cgemm._src.compat.private import exists
from te_cgemm._src.fp8.sets import QuantizerSet
from te_cgemm._src.partition.mesh import AnyMesh
from te_cgemm._src.partition.plan import Plan

Wide = tuple[jax.Array, ...]
Tuning = tuple[tuple[str, int], ...]  # A backend's own settings, by name. Empty for its defaults.
Footprint = Mapping[str, int]  # The fewest of each collective below, or of the instructions that name a kernel.
GATHERS, SCATTERS, PERMUTES = "all-gathers", "reduce-scatters", "permutes"
PASSES: tuple[str, ...] = ("forward", "backward")
LEFT_OUT, LOOPED_BACK = "left out", "looped back"


@dataclass(frozen=True)
class Call:
    """A layer's call, as a backend is asked about it."""

    plan: Plan
    quantizers: Sequence[QuantizerSet]  # One set for each product.
    by_name: bool  # Otherwise `auto` asks.

    def sizes(self, in_order: bool) -> list[Sizes]:
        pairs = zip(self.plan.products, self.quantizers, strict=True)
        return [Sizes.of(self.plan, weights, in_order, bool(quantizers)) for weights, quantizers in pairs]


@dataclass(frozen=True)
class Backend(abc.ABC):
    """A layer's forward product for each collective, and the two gradients of each."""

    name: ClassVar[str]
    cuts_wide_into: ClassVar[str] = ""  # The parts in which it can also take a wide value, if there are any.
    fences_sums: ClassVar[bool] = False  # Each sum over DP has only one GEMM of its own layer beside it.
    keeps_gather: ClassVar[bool] = False  # XLA may reuse its forward gather in the backward pass.
    applies_scales: ClassVar[bool] = False  # Those of `Gemms.factors`, to the output and the input's gradient.
    # Those for which `auto` weighs it against the others, by its `steps`.
    modelled_passes: ClassVar[tuple[str, ...]] = ()
    # What becomes of its transfers on `ImaginedLinks`, if it can run on them.
    alone: ClassVar[str] = ""
    is_opaque: ClassVar[bool] = False  # XLA cannot split its kernels along a vmap's dim.
    checks_on_one_gpu: ClassVar[bool] = False  # With one GPU, `check` lets its ranks share it in place of using CPUs.
    # Into how many pieces it may cut the exchange of a mixture of experts, the usual number first. None if it has none.
    exchange_pieces: ClassVar[tuple[int, ...]] = ()
    private_names: ClassVar[tuple[str, ...]] = ()  # Those of JAX that it needs. Without one, it alone is refused.

    plan: Plan
    gemms: Gemms
    links: Links
    tuning: Tuning = ()
    cover: Any = None  # In a relay's backward pass, it is ready once a GEMM that can hide a transfer has run.
    summed: Callable[[jax.Array], Any] = jnp.asarray  # From this device's term of the weights' gradient to the sums.

    @classmethod
    def state(cls) -> tuple[bool, str]:
        """For `doctor`, without starting a device: whether this machine can run it, and what to know or do."""
        return True, "runs on any JAX platform"

    @classmethod
    def is_present(cls) -> bool:
        """Whether a user here would expect it, so that `bench` tries it and a choice says why it was passed over."""
        return True

    @classmethod
    def is_preferred(cls) -> bool:
        """Whether `auto` takes it wherever it can run and no winner is saved."""
        return False

    @classmethod  # noqa: B027
    def join_job(cls) -> None:
        """Called on all ranks once they have met, which is the last time that they are sure to be together."""

    @classmethod
    def refusals(cls, call: Call) -> list[str]:
        """Each reason, with its remedy, not to run this call. All ranks must get the same answer, and asking
        must change no state."""
        return []

    @classmethod
    def problems(cls, call: Call | None) -> list[str]:
        """What this JAX lacks for it, or else its refusals of `call`."""
        remedy = "install a JAX that te_cgemm's README lists, or upgrade te_cgemm"
        lacking = [f"JAX {jax.__version__} has no {name}; {remedy}" for name in cls.private_names if not exists(name)]
        if lacking or call is None:
            return lacking
        if cls.is_opaque and (axes := call.plan.vmapped_axes):
            return [f"a vmap's dim is split over {min(axes)!r}; map that axis with shard_map"]
        return cls.refusals(call)

    @classmethod
    def peers_on(cls, mesh: AnyMesh) -> tuple[str, str] | None:
        """If it can stand in for its peers: which kind it has on this mesh, and what a result then does not show."""
        return None

    @classmethod
    def tunings(cls, mesh: AnyMesh, sizes: Sizes, backward: bool) -> Sequence[Tuning]:
        """What `bench` tries for a pass, and the model too if it knows this backend. The usual one comes first."""
        return [()]

    @classmethod
    def require_tuning(cls, tuning: Tuning) -> None:
        """Raise a ValueError for settings from a file that it could not run."""
        if tuning:
            raise ValueError(f"the backend {cls.name} has no settings")

    @classmethod
    def steps(cls, sizes: Sizes, tuning: Tuning, backward: bool, reuses_gather: bool) -> list[Step]:
        """What one of its `modelled_passes` does, for the cost model."""
        raise NotImplementedError

    @classmethod
    @abc.abstractmethod
    def footprint(cls, mesh: AnyMesh, size: int, tuning: Tuning, gathers: bool, backward: bool) -> Footprint:
        """What a compiled pass holds, in a group of `size`. It holds no collective that is not named."""

    @abc.abstractmethod
    def gather_gemm(self, x: jax.Array, weights: jax.Array, in_order: bool) -> Wide: ...

    @abc.abstractmethod
    def gemm_scatter(self, x: Wide, weights: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def gather_gemm_grads(self, x: jax.Array, weights: jax.Array, dy: Wide) -> tuple[jax.Array, jax.Array]: ...

    @abc.abstractmethod
    def gemm_scatter_grads(self, x: Wide, weights: jax.Array, dy: jax.Array) -> tuple[Wide, jax.Array]: ...

    def sums_itself(self, gathers: bool) -> bool:
        """Whether it returns the weights' gradient of this kind of product as `summed` gives it."""
        return False

    def beside_sum(self, d_weights: jax.Array, dy: jax.Array, weights: jax.Array, dtype: Any) -> tuple[jax.Array, Any]:
        """The input's gradient, and the weights' summed over DP beside that GEMM."""
        d_weights, dy = jax.lax.optimization_barrier((d_weights, dy))
        sums, dx = self.summed(d_weights), self.gemms.input_grad(dy, weights, dtype)
        # The sum must be over before the next transfer, or XLA moves it behind that.
        return after(dx, sums), sums

    def finished(self, role: str, sums: Any, dtype: Any) -> Any:
        """The output or the input's gradient, from what it computed for "x" or "dgrad"."""
        finish = (lambda each: each) if self.applies_scales else partial(self.gemms.finish, (role, "kernel"))
        return jax.tree.map(lambda each: finish(each).astype(dtype), sums)

    def pinned(self, grads: Any) -> Any:
        """A reduce-scatter's gradients. Unfenced, XLA puts the weights' off until a later transfer needs cover, and the
        gathered dy stays in memory."""
        return grads if self.plan.in_relay else jax.lax.optimization_barrier(grads)

    @property
    def partial_dtype(self) -> Any:
        """The dtype in which partial sums cross the link."""
        return self.sum_dtype if self.plan.reduce_in_float32 else self.plan.dtype

    @property
    def sum_dtype(self) -> Any:
        return jnp.promote_types(self.plan.dtype, jnp.float32)
