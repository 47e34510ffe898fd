"""What the kernel needs beyond Pallas, which a GPU and the interpreter each provide in their own way."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from te_cgemm._src.kernels.common.indexing import Ref


class Counters(abc.ABC):
    """Integers that are zero when the kernel starts. A warp calls each method as one."""

    @abc.abstractmethod
    def take(self, cell: Any) -> jax.Array:
        """Add one, and return what was there."""

    @abc.abstractmethod
    def post(self, cell: Any, value: jax.Array) -> None:
        """Set a counter that nothing else writes, for this rank's other warps."""

    @abc.abstractmethod
    def signal(self, cell: Any, device: Any = None) -> None:
        """Add one, after everything that this warp has sent has landed."""

    @abc.abstractmethod
    def wait(self, cell: Any, least: Any, for_data: bool = True) -> jax.Array:
        """The value once it has reached `least`. If it never does, the kernel ends with an error."""


@dataclass(frozen=True)
class Buffers:
    """Matrices in shared memory. Arithmetic sees a `matrix`, and the copy engine each `strip` of one line's width."""

    matrix: Callable[[Any], Ref]
    strip: Callable[[Any, Any], Ref]


@dataclass(frozen=True)
class Chip(abc.ABC):
    patience: float = 600.0  # Seconds. XLA has lined up the ranks by then, but a debugger may still stop one.

    @abc.abstractmethod
    def clusters(self, ranks: int, blocks: int) -> int:
        """How many are started for each of the ranks that share the chip."""

    @abc.abstractmethod
    def launch(self, body: Callable[..., None], ranks: int, blocks: int, **types: Any) -> Callable[..., Any]:
        """Call `body(rank, cluster, make_counters, *refs, **scratch)` in each warpgroup."""

    @abc.abstractmethod
    def buffer_type(self, count: int, rows: int, columns: int, dtype: Any) -> Any: ...

    @abc.abstractmethod
    def buffers(self, scratch: Any) -> Buffers: ...
