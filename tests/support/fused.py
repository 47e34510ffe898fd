"""Problems for the fused kernel with what NumPy says of them, and peers and targets that misbehave.

As a script, it runs the problems many times on virtual ranks of a Hopper GPU.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from layers import normal

from te_cgemm._src.kernels.sm90.collective_gemm import interpreter, kernel
from te_cgemm._src.kernels.sm90.collective_gemm.hopper import Hopper
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Virtual
from te_cgemm._src.kernels.sm90.collective_gemm.problem import GemmOperands, Problem
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import Tiles

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
SMALL = Tiles(tokens=32, stages=2, blocks=1)
_FINISHED, _HOLDS = -1, -2  # Counters that the kernel does not use.


@dataclass(frozen=True)
class Scene:
    """One problem on all ranks. A chunk is [outer, rows], and the weights are k x n."""

    gathers: bool
    ranks: int
    outer: int = 1
    rows: int = 32
    k: int = 64
    n: int = 64
    backward: bool = False
    dtypes: tuple = ("bfloat16",) * 3  # Of the tokens, the weights and the result.
    tiles: Tiles = SMALL

    @property
    def problem(self):
        contracted_dim = int(self.backward or "float8" in self.dtypes[0])
        return Problem(self.gathers, self.ranks, contracted_dim, jnp.dtype(self.dtypes[2]), self.backward, self.tiles)

    def operands(self, seed=0, ranks_per_launch=None):
        first, weights = (ranks_per_launch or self.ranks, self.outer), (self.k, self.n)
        return GemmOperands(
            normal(seed, (*first, self.rows * (1 if self.gathers else self.ranks), self.k), self.dtypes[0]),
            normal(seed + 1, (first[0], *(weights[::-1] if self.problem.contracted_dim else weights)), self.dtypes[1]),
            np.float32([0.37]) if "float8" in self.dtypes[0] else None,
            normal(seed + 2, (*first, self.rows, self.n), self.dtypes[1]) if self.backward > self.gathers else None,
        )

    def error(self, operands, results):
        """Relative to the largest entry, and infinite unless what is gathered is exact."""
        tokens, weights = (np.asarray(each, np.float32) for each in operands[:2])
        weights = weights.swapaxes(1, 2) if self.problem.contracted_dim else weights
        weights = weights * (1 if operands.scale is None else operands.scale)
        if self.gathers:
            expected = np.stack([np.concatenate(tokens, 1) @ each for each in weights])
        else:
            expected = np.stack(np.split(sum(map(np.matmul, tokens, weights)), self.ranks, 1))
        assert (results[0].shape, results[0].dtype, len(results)) == (expected.shape, self.dtypes[2], 1 + self.backward)
        payload = operands.tokens if self.gathers else operands.side_payload
        for gathered in results[1:]:
            if (np.asarray(gathered) != np.concatenate(payload, 1)).any():
                return np.inf
        error = np.abs(np.asarray(results[0], np.float32) - expected).max() / np.abs(expected).max()
        return np.nan_to_num(error, nan=np.inf)

    @property
    def limit(self):
        # The tensor cores add FP8 products with fewer bits than float32 has.
        return {"bfloat16": 1e-2, "float16": 1.5e-3, "float32": 2e-3 if "float8" in self.dtypes[0] else 1e-5}[
            self.dtypes[2]
        ]


def _hold(seconds, must_be_awaited, finishers, every_time):
    if interpreter._add(_HOLDS, 1) and not every_time:
        return 0
    with interpreter._changed:
        finished = interpreter._changed.wait_for(lambda: interpreter._values[_FINISHED] >= finishers, seconds)
    if finished and must_be_awaited:
        interpreter._outcomes.put(AssertionError("The others ended without waiting for the rank that was held."))
    return 0


@dataclass(frozen=True)
class Holding(interpreter.Interpreter):
    """It can hold one rank for some seconds, or until all others have ended if that is sooner."""

    held: int = 1
    seconds: float = 3.0
    from_the_start: bool = True
    must_be_awaited: bool = True

    def launch(self, body, ranks, blocks, **types):
        def held_back(rank, cluster, make_counters, *refs, **scratch):
            counters = make_counters(0)
            if self.from_the_start:
                self.hold(counters, rank, ranks, blocks)
            body(rank, cluster, make_counters, *refs, **scratch)
            pl.when(rank != self.held)(lambda: counters.signal(_FINISHED))

        return super().launch(held_back, ranks, blocks, **types)

    def hold(self, counters, rank, ranks, blocks=1, every_time=True):
        @pl.when(rank == self.held)
        def _():
            warpgroups = 3 * (ranks - 1) * self.resident * blocks
            counters.in_order(partial(_hold, self.seconds, self.must_be_awaited, warpgroups, every_time))


class MissingWait(Virtual):
    def wait(self, counters, counter, signals):
        pass


class EarlySignal(Virtual):
    def send_and_signal(self, counters, virtual_rank, send, signal):
        signal()
        self.target.hold(counters, virtual_rank, self.size)
        send()


class WrongPeer(Virtual):
    def with_peer(self, virtual_rank, distance, action):
        super().with_peer(virtual_rank, self.size - distance, action)


class DroppedPartialSum(Virtual):
    def send(self, source, to, array, index):
        pl.when(to.rank != 0)(partial(super().send, source, to, array, index))


class LateSidePayload(Virtual):
    """No fault. It holds the communication warp alone, so that partial sums come on time."""

    def send_and_signal(self, counters, virtual_rank, send, signal):
        if "_send_message" in getattr(send, "__qualname__", ""):
            self.target.hold(counters, virtual_rank, self.size, every_time=False)
        super().send_and_signal(counters, virtual_rank, send, signal)


@dataclass(frozen=True)
class CrowdedHopper(Hopper):
    """One rank starts a millisecond late, and two thirds of the blocks find no free SM until others have ended."""

    def clusters(self, ranks, blocks):
        return 3 * super().clusters(ranks, blocks)

    def launch(self, body, ranks, blocks, **types):
        def late(rank, cluster, make_counters, *refs, **scratch):
            @pl.when(rank == 1)
            def _():
                make_counters(1).run_ptx("nanosleep.u32 1000000;", 0)

            body(rank, cluster, make_counters, *refs, **scratch)

        return super().launch(late, ranks, blocks, **types)


ON_A_GPU = [
    Scene(gathers, *sizes, backward, dtypes, tiles)
    for gathers in (True, False)
    for sizes, backward, dtypes, tiles in [
        ((8, 1, 375, 4544, 568), False, ("bfloat16",) * 3, Tiles()),
        ((4, 2, 750, 3696, 1024), True, ("float16",) * 3, Tiles(stages=4)),
        ((3, 1, 1024, 1008, 2064), True, (E5M2, E4M3, "bfloat16"), Tiles(blocks=1)),
        ((2, 3, 50, 200, 136), False, ("bfloat16", "bfloat16", "float32"), Tiles(tokens=128, stages=5)),
    ]
]

if __name__ == "__main__":
    for scene in ON_A_GPU:
        for target in (Hopper(timeout=20), CrowdedHopper(timeout=20)):
            run = jax.jit(partial(kernel.run, scene.problem, Virtual(scene.ranks, target)))
            inputs = [scene.operands(seed) for seed in (0, 5)]  # In turns, so that stale memory is wrong.
            placed = jax.device_put(inputs)
            firsts = [run(each) for each in placed]
            errors = [scene.error(*each) for each in zip(inputs, firsts, strict=True)]
            print(scene, target, errors, flush=True)
            assert max(errors) < scene.limit
            for number in range(100):
                assert all(map(jnp.array_equal, run(placed[number % 2]), firsts[number % 2])), f"run {number} differs"
