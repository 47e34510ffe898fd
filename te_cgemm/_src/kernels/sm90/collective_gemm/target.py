"""What the kernel needs beyond Pallas, which a GPU and the interpreter each provide in their own way."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.typing import DTypeLike

from te_cgemm._src.kernels.common.indexing import IntLike, Ref

DeviceId = Mapping[str, jax.Array]  # A device's index along each mesh axis of the TPSP group.


class Counters(abc.ABC):
    """Integers that are zero when the kernel starts. All lanes of a warp call each method together."""

    @abc.abstractmethod
    def fetch_increment(self, counter: IntLike) -> jax.Array:
        """Add one, and return the previous value."""

    @abc.abstractmethod
    def publish(self, counter: IntLike, value: jax.Array) -> None:
        """Set a counter that nothing else writes, for this rank's other warps."""

    @abc.abstractmethod
    def signal(self, counter: IntLike, device: DeviceId | None = None) -> None:
        """Add one, after everything that this warp has sent has landed."""

    @abc.abstractmethod
    def wait(self, counter: IntLike, minimum: IntLike, for_data: bool = True) -> jax.Array:
        """Return the value once it has reached `minimum`. If it never does, the kernel ends with an error.

        With `for_data`, the data that was sent before the signals can then be read.
        """


@dataclass(frozen=True)
class SmemViews:
    """Two views of a stack of matrices in shared memory."""

    matrix: Callable[[IntLike], Ref]  # A whole matrix, for arithmetic.
    box: Callable[[IntLike, IntLike], Ref]  # Some of a matrix's columns, `SWIZZLE_BYTES` wide, for TMA.


@dataclass(frozen=True)
class KernelTarget(abc.ABC):
    """What runs the kernel."""

    timeout: float = 600.0  # Seconds for one wait. XLA has lined up the ranks by then, but a debugger may stop one.

    @abc.abstractmethod
    def clusters(self, ranks: int, blocks: int) -> int:
        """Return how many clusters of `blocks` blocks each rank gets, when one launch runs `ranks` ranks."""

    @abc.abstractmethod
    def launch(self, body: Callable[..., None], ranks: int, blocks: int, **types: Any) -> Callable[..., Any]:
        """Return a kernel that calls `body(virtual_rank, cluster, make_counters, *refs, **scratch)` in each warpgroup.

        `types` are the `out_type` and `scratch_types` of `plgpu.kernel`.
        """

    @abc.abstractmethod
    def smem_type(self, count: int, rows: int, columns: int, dtype: DTypeLike) -> Any:
        """Return the scratch type of `count` swizzled matrices."""

    @abc.abstractmethod
    def smem_views(self, scratch: Ref) -> SmemViews:
        """Return the views of scratch memory whose type came from `smem_type`."""
