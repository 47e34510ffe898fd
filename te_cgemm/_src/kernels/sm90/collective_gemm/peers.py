"""The other ranks of a kernel's TPSP group, real or simulated, and how the kernel reaches them."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from te_cgemm._src.kernels.common.indexing import IntLike, Ref, div_mod
from te_cgemm._src.kernels.sm90.collective_gemm.hopper import GlobalCounters
from te_cgemm._src.kernels.sm90.collective_gemm.target import Counters, DeviceId, KernelTarget

LINK_COUNTERS = 2  # The first counters are reserved for `Loopback`'s link.


class Destination(NamedTuple):
    rank: IntLike
    virtual_rank: IntLike = 0  # Its place among the ranks that are stacked in the arrays.
    device: DeviceId | None = None  # None means this device.

    def view(self, array: Ref) -> Ref:
        """Return the array as it lies on the destination's device."""
        return array if self.device is None else plgpu.remote_ref(array, self.device)


@dataclass(frozen=True)
class Peers(abc.ABC):
    size: int  # The ranks in the group, this one included.
    target: KernelTarget

    @property
    def ranks_per_launch(self) -> int:
        """The number of ranks that one launch runs. Their arrays are stacked along the first dim."""
        return 1

    @abc.abstractmethod
    def rank(self, virtual_rank: jax.Array) -> IntLike:
        """Return the calling block's rank in the group."""

    @abc.abstractmethod
    def with_peer(self, virtual_rank: jax.Array, distance: jax.Array, action: Callable[[Destination], None]) -> None:
        """Call `action` for the rank `distance` places on, which may be this one."""

    def send_and_signal(
        self, counters: Counters, virtual_rank: jax.Array, send: Callable[[], None], signal: Callable[[], None]
    ) -> None:
        """Send, and then signal. Tests override this to delay the data or to break the order."""
        send()
        signal()

    def send(self, source: Ref, to: Destination, array: Ref, index: tuple[Any, ...]) -> None:
        """Start a TMA copy from shared memory into the destination's `array[index]`."""
        plgpu.copy_smem_to_gmem(source, to.view(array).at[index])

    def signal(self, counters: Counters, to: Destination, counter: IntLike, sent_bytes: int) -> None:
        counters.signal(counter, to.device)

    def wait(self, counters: Counters, counter: IntLike, signals: int) -> None:
        counters.wait(counter, signals)


@dataclass(frozen=True)
class Real(Peers):
    """The peers are other GPUs, along some axes of the enclosing `shard_map`."""

    axes: tuple[tuple[str, int], ...]  # The name and size of each, major first.

    def rank(self, virtual_rank: jax.Array | None = None) -> IntLike:
        rank: IntLike = 0
        for axis, size in self.axes:
            rank = rank * size + lax.axis_index(axis)
        return rank

    def with_peer(self, virtual_rank: jax.Array, distance: jax.Array, action: Callable[[Destination], None]) -> None:
        def branch(static_distance: int) -> None:
            action(self._destination(static_distance))

        # Each peer needs a branch, because the host builds a remote copy's TMA descriptor and must know where it goes.
        for static_distance in range(self.size):
            pl.when(distance == static_distance)(partial(branch, static_distance))

    def _destination(self, distance: int) -> Destination:
        if not distance:
            return Destination(self.rank())
        _, rank = div_mod(self.rank() + distance, self.size)
        (major_axis, _), *minor_axes = self.axes
        device = {}
        rest = rank
        for axis, size in reversed(minor_axes):
            rest, device[axis] = div_mod(rest, size)
        device[major_axis] = rest
        return Destination(rank, device=device)


@dataclass(frozen=True)
class Virtual(Peers):
    """All ranks share one device and one launch, each with its own blocks and its own part of every array."""

    @property
    def ranks_per_launch(self) -> int:
        return self.size

    def rank(self, virtual_rank: jax.Array) -> IntLike:
        return virtual_rank

    def with_peer(self, virtual_rank: jax.Array, distance: jax.Array, action: Callable[[Destination], None]) -> None:
        _, rank = div_mod(virtual_rank + distance, self.size)
        action(Destination(rank, virtual_rank=rank))


@dataclass(frozen=True)
class Loopback(Peers):
    """One rank has the whole device. What it sends comes back as a peer's, no sooner than a link would carry it."""

    bytes_per_second: float | None = None

    def rank(self, virtual_rank: jax.Array) -> IntLike:
        return 0

    def with_peer(self, virtual_rank: jax.Array, distance: jax.Array, action: Callable[[Destination], None]) -> None:
        action(Destination(0))

    def signal(self, counters: Counters, to: Destination, counter: IntLike, sent_bytes: int) -> None:
        if self.bytes_per_second and isinstance(counters, GlobalCounters):
            plgpu.wait_smem_to_gmem(0)
            nanoseconds = round(sent_bytes * 1e9 / self.bytes_per_second)
            counters.run_ptx(_WAIT_FOR_LINK, 0, nanoseconds, broadcast=True)
        super().signal(counters, to, counter, sent_bytes)


# All blocks queue for one link. Its two counters hold when it was first used, and how long after that it is next free.
_WAIT_FOR_LINK = """{ .reg .b32 origin, now, end; .reg .pred early;
@!first bra CARRIED;
mov.u32 now, %globaltimer_lo; or.b32 now, now, 1;
atom.relaxed.gpu.global.cas.b32 origin, [$1], 0, now;
setp.eq.u32 early, origin, 0; selp.b32 origin, now, origin, early; sub.s32 now, now, origin;
atom.relaxed.gpu.global.max.s32 end, [$1+4], now;
atom.relaxed.gpu.global.add.s32 end, [$1+4], $2; add.s32 end, end, $2;
CARRYING: nanosleep.u32 32; mov.u32 now, %globaltimer_lo; sub.s32 now, now, origin;
setp.lt.s32 early, now, end; @early bra CARRYING;
CARRIED: }"""
