"""The contract of a backend: its four products on one device's shards, and what its compiled program holds.

With t devices in the group, and the token dims flattened around the sequence, the values have these shapes:

| Value           | Shape on one device         |
|-----------------|-----------------------------|
| seq-sharded     | [outer, rows, hidden]       |
| feature-sharded | [outer, t * rows, features] |
| weights         | [contracted, produced]      |

A feature-sharded value is a tuple of parts. A single part holds all tokens in order. Between the two GEMMs of an MLP
the order does not matter, so the ring leaves the value as its t chunks, and the pipeline as its pieces.
"""

import abc
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax

from te_cgemm._src.core.choice import PASSES, Tuning
from te_cgemm._src.core.cost.work import Step
from te_cgemm._src.core.mesh import AnyMesh
from te_cgemm._src.core.op import Status
from te_cgemm._src.core.workload.footprint import Footprint
from te_cgemm._src.ops.linear.backends.context import Context
from te_cgemm._src.ops.linear.plan import Plan
from te_cgemm._src.ops.linear.sizes import GemmSizes

Parts = tuple[jax.Array, ...]


class AllReduced(NamedTuple):
    """A wgrad that the backend has already passed through `Context.dp_all_reduce`."""

    value: Any


Wgrad = jax.Array | AllReduced


@dataclass(frozen=True)
class NoSettings:
    pass


class Runtime:
    """What a backend needs of the machine and of the job. This one serves those that are written in plain JAX."""

    def status(self) -> Status:
        return Status()

    def is_present(self) -> bool:
        """Return whether a user here would expect the backend, so that `bench` tries it."""
        return True

    def is_preferred(self) -> bool:
        """Return whether `auto` takes the backend wherever it can run and no winner is saved."""
        return False

    def join_job(self) -> None:
        """See `Op.join_job`."""

    def stand_in_peers(self, mesh: AnyMesh) -> tuple[str, str] | None:
        """Return the kind of peers that the backend can play on this mesh, and what a result then does not show."""
        return None


@dataclass(frozen=True)
class Backend(abc.ABC):
    """An instance is the backend with its settings."""

    name: ClassVar[str]
    cuts_into: ClassVar[str] = ""  # The kind of parts in which it can take a feature-sharded value, if there is one.
    applies_scales: ClassVar[bool] = False  # It applies FP8's scales to the output and the dgrad by itself.
    runtime: ClassVar[Runtime] = Runtime()

    settings: Any = NoSettings()  # A frozen dataclass of integers, which refuses values that cannot run.

    @classmethod
    def tuned(cls, tuning: Tuning) -> Self:
        """Return the backend with these settings in place of its defaults, or raise a ValueError."""
        defaults = cls().settings
        known = asdict(defaults).keys()
        if unknown := dict(tuning).keys() - known:
            lacking = f"setting {min(unknown)!r}" if known else "settings"
            raise ValueError(f"the backend {cls.name} has no {lacking}")
        return cls(replace(defaults, **dict(tuning)))

    @classmethod
    def tunings(cls, mesh: AnyMesh, sizes: GemmSizes, backward: bool) -> Sequence[Tuning]:
        """Return the settings that are worth trying for one pass. The usual one comes first."""
        return [()]

    @classmethod
    def refusals(cls, plan: Plan, forced: bool) -> list[str]:
        """See `Call.refusals`."""
        return []

    @abc.abstractmethod
    def footprint(self, plan: Plan, gathers: bool, backward: bool) -> Footprint:
        """Return what one compiled pass of an all-gather or a reduce-scatter product holds."""

    @abc.abstractmethod
    def gather_gemm(self, ctx: Context, x: jax.Array, weights: jax.Array, in_order: bool) -> Parts:
        """Return `all_gather(x) @ weights`. If `in_order` is true, that must be a single part."""

    @abc.abstractmethod
    def gemm_scatter(self, ctx: Context, x: Parts, weights: jax.Array) -> jax.Array:
        """Return `reduce_scatter(x @ weights)`."""

    @abc.abstractmethod
    def gather_gemm_grads(self, ctx: Context, x: jax.Array, weights: jax.Array, dy: Parts) -> tuple[jax.Array, Wgrad]:
        """Return the dgrad and the wgrad of `gather_gemm`."""

    @abc.abstractmethod
    def gemm_scatter_grads(self, ctx: Context, x: Parts, weights: jax.Array, dy: jax.Array) -> tuple[Parts, Wgrad]:
        """Return the dgrad, in the same parts as `x`, and the wgrad of `gemm_scatter`."""


@dataclass(frozen=True)
class ModelledBackend(Backend):
    """A backend whose time the cost model can estimate, so that `auto` may take it unmeasured."""

    modelled_passes: ClassVar[tuple[str, ...]] = PASSES
    fences_all_reduce: ClassVar[bool] = False  # Each all-reduce over DP has only one GEMM of its own layer beside it.

    @abc.abstractmethod
    def steps(self, sizes: GemmSizes, backward: bool, reuses_gather: bool) -> list[Step]:
        """Return what one of its `modelled_passes` computes and sends."""
