"""Who a kernel's peers are, and how it reaches them."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from te_cgemm._src.kernels.common.indexing import Ref, split
from te_cgemm._src.kernels.sm90.collective_gemm.chip import Chip, Counters
from te_cgemm._src.kernels.sm90.collective_gemm.hopper import GlobalCounters

LINK_CELLS = 2  # The first counters are left to the peers.


class Destination(NamedTuple):
    rank: Any
    host: Any = 0  # Which of the ranks that are stacked in the arrays.
    device: Any = None  # None for this one.

    def view(self, array: Ref) -> Ref:
        return array if self.device is None else plgpu.remote_ref(array, self.device)


@dataclass(frozen=True)
class Peers(abc.ABC):
    size: int
    chip: Chip

    @property
    def hosted(self) -> int:
        """How many ranks one launch plays. Their arrays are stacked along the first dim."""
        return 1

    @abc.abstractmethod
    def rank(self, host: jax.Array) -> Any: ...

    @abc.abstractmethod
    def reach(self, host: jax.Array, distance: jax.Array, act: Callable[[Destination], None]) -> None:
        """Call `act` for the rank `distance` places on, which may be this one."""

    def deliver(self, counters: Counters, host: Any, send: Callable[[], None], signal: Callable[[], None]) -> None:
        send()
        signal()

    def send(self, strip: Ref, to: Destination, array: Ref, index: tuple[Any, ...]) -> None:
        plgpu.copy_smem_to_gmem(strip, to.view(array).at[index])

    def announce(self, counters: Counters, to: Destination, cell: Any, sent_bytes: int) -> None:
        counters.signal(cell, to.device)

    def expect(self, counters: Counters, cell: Any, signals: int) -> None:
        counters.wait(cell, signals)


@dataclass(frozen=True)
class Real(Peers):
    """Other GPUs, along these axes of the enclosing `shard_map`."""

    axes: tuple[tuple[str, int], ...]

    def rank(self, host: Any = None) -> Any:
        rank: Any = 0
        for axis, size in self.axes:
            rank = rank * size + lax.axis_index(axis)
        return rank

    def reach(self, host: jax.Array, distance: jax.Array, act: Callable[[Destination], None]) -> None:
        # One branch for each peer, because the host builds a remote copy's descriptor and must know where it goes.
        for each in range(self.size):
            pl.when(distance == each)(partial(lambda each: act(self._destination(each)), each))

    def _destination(self, distance: int) -> Destination:
        if not distance:
            return Destination(self.rank())
        rank = rest = split(self.rank() + distance, self.size)[1]
        device = {}
        for axis, size in self.axes[:0:-1]:
            rest, device[axis] = split(rest, size)
        return Destination(rank, device=device | {self.axes[0][0]: rest})


@dataclass(frozen=True)
class Virtual(Peers):
    """All ranks share one chip, each with its own blocks and its own part of every array."""

    @property
    def hosted(self) -> int:
        return self.size

    def rank(self, host: jax.Array) -> Any:
        return host

    def reach(self, host: jax.Array, distance: jax.Array, act: Callable[[Destination], None]) -> None:
        rank = split(host + distance, self.size)[1]
        act(Destination(rank, rank))


@dataclass(frozen=True)
class Loopback(Peers):
    """One rank has the whole chip. What it sends comes back as a peer's, no sooner than a link would carry it."""

    bytes_per_second: float | None = None

    def rank(self, host: jax.Array) -> Any:
        return 0

    def reach(self, host: jax.Array, distance: jax.Array, act: Callable[[Destination], None]) -> None:
        act(Destination(0))

    def announce(self, counters: Counters, to: Destination, cell: Any, sent_bytes: int) -> None:
        if self.bytes_per_second and isinstance(counters, GlobalCounters):
            plgpu.wait_smem_to_gmem(0)
            nanoseconds = round(sent_bytes * 1e9 / self.bytes_per_second)
            counters.run(_BOOK_THE_LINK, 0, nanoseconds, share=True)
        super().announce(counters, to, cell, sent_bytes)


# All blocks queue for one link. Its two cells hold when it was first used, and how long after that it is next free.
_BOOK_THE_LINK = """{ .reg .b32 origin, now, end; .reg .pred early;
@!first bra CARRIED;
mov.u32 now, %globaltimer_lo; or.b32 now, now, 1;
atom.relaxed.gpu.global.cas.b32 origin, [$1], 0, now;
setp.eq.u32 early, origin, 0; selp.b32 origin, now, origin, early; sub.s32 now, now, origin;
atom.relaxed.gpu.global.max.s32 end, [$1+4], now;
atom.relaxed.gpu.global.add.s32 end, [$1+4], $2; add.s32 end, end, $2;
CARRYING: nanosleep.u32 32; mov.u32 now, %globaltimer_lo; sub.s32 now, now, origin;
setp.lt.s32 early, now, end; @early bra CARRYING;
CARRIED: }"""
