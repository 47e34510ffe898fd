"""In how many pieces the tokens are exchanged. A backend's name stands for the numbers that it allows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from te_cgemm._src import backends
from te_cgemm._src.backends.base import Backend
from te_cgemm._src.backends.work import Send, Step, Work
from te_cgemm._src.config.calibration import Collective
from te_cgemm._src.config.hardware import Hardware
from te_cgemm._src.moe.plan import ExpertPlan
from te_cgemm._src.moe.rule import OP, load_of
from te_cgemm._src.selection.choice import decide, record
from te_cgemm._src.selection.cost import seconds_of
from te_cgemm._src.selection.known import hardware_of, kind_of
from te_cgemm._src.selection.picks import Choice, everywhere
from te_cgemm._src.selection.transfers import Endpoints

_LEAST_GAIN = 1.01  # Less than a dense layer must gain, because pieces also save memory here.
_SMALL_KERNELS = 8  # Those that a piece adds for its indices and weights, in both passes.


@dataclass(frozen=True)
class Exchange:
    """A call of `moe`, as the choice of a backend asks about it."""

    plan: ExpertPlan
    in_fp8: bool
    axis: str = "EP"

    @property
    def products(self) -> list[tuple[str, tuple[int, ...]]]:
        return [(OP, (self.plan.experts, self.plan.hidden, 2 * self.plan.ffn))]

    def describe(self) -> dict[str, Any]:
        plan = self.plan
        sizes = {"tokens": plan.local_tokens, "hidden": plan.hidden, "features": plan.ffn, "experts": plan.experts}
        product = {"op": OP, **sizes, "experts_per_token": plan.per_token}
        return {"ep": plan.group.size, "dtype": plan.dtype.name, "products": [product]} | (
            {"recipes": ["Float8CurrentScaling"]} if self.in_fp8 else {}
        )

    def problems(self, backend: type[Backend]) -> list[str]:
        is_able = backend.exchange_pieces or self.plan.group.size == 1
        return [] if is_able else ["it has no exchange of tokens between experts"]

    def fastest(self, hardware: Hardware) -> tuple[Choice | None, str]:
        plain_us, ours_us = (
            1e6 * _seconds(self, hardware, self.pieces(name, hardware)) for name in (backends.PLAIN, backends.PORTABLE)
        )
        if plain_us < _LEAST_GAIN * ours_us:
            return None, f"overlap would gain nothing on {plain_us:.0f} us (modelled, both passes)"
        reason = f"{ours_us:.0f} us against {plain_us:.0f} us for plain all-to-alls (modelled, both passes)"
        return everywhere(backends.PORTABLE, 1), reason

    def pieces(self, name: str, hardware: Hardware | None) -> int:
        allowed = backends.named(name).exchange_pieces if self.plan.group.size > 1 else (1,)
        if hardware is None:
            return allowed[0]
        return min(
            allowed, key=lambda count: _seconds(self, hardware, count) * (1 if count == allowed[0] else _LEAST_GAIN)
        )


def choose(plan: ExpertPlan, in_fp8: bool) -> tuple[str, int]:
    """The backend's name and the number of pieces. Both passes share them, because one saves pieces for the other."""
    exchange = Exchange(plan, in_fp8)
    found, reason = decide(exchange)
    name = found[0][0].name if found else backends.PLAIN
    pieces = exchange.pieces(name, hardware_of(kind_of(plan.mesh)))
    record(exchange, everywhere(name, 1), f"{reason}; in {pieces} pieces" if pieces > 1 else reason)
    return name, pieces


@functools.lru_cache(256)
def _seconds(exchange: Exchange, hardware: Hardware, pieces: int) -> float:
    plan, size, peers = exchange.plan, exchange.plan.dtype.itemsize, exchange.plan.group.size
    hidden, ffn, load = plan.hidden, plan.ffn, load_of(plan, pieces)
    rows, narrow = peers * plan.buffers(pieces).piece_rows, 1 if exchange.in_fp8 else size

    def gemm(depth: int, columns: int) -> Work:
        return load.of_multiply(depth, columns, narrow, size).work

    def weights_grad(depth: int, columns: int) -> Work:
        return load.times(pieces).of_outer(depth, columns, size, plan.local_experts * depth * columns * size).work

    def moving(kernels: Sequence[Work], itemsize: int) -> list[Step]:
        return [Step(kernels, Send(Collective.ALL_TO_ALL, rows * hidden * itemsize * (peers - 1) // peers))]

    copy, activation = Work(2 * rows * hidden * size), Work(3 * rows * ffn * size)
    collect = Work(rows * hidden * size + 8 * plan.local_tokens * hidden / pieces)
    steps = [Step([Work(0)] * _SMALL_KERNELS * pieces)]
    for first, second, between, last in (
        (gemm(hidden, 2 * ffn), [activation, gemm(ffn, hidden)], [], []),
        (gemm(hidden, ffn), [activation, activation, gemm(2 * ffn, hidden)], [(ffn, hidden)], [(hidden, 2 * ffn)]),
    ):
        steps += [
            Step([copy]),
            *moving([copy] * (pieces > 1), narrow),
            *moving([copy, first, copy], narrow) * (pieces - 1),
        ]
        steps += [Step([copy, first, *(weights_grad(*each) for each in between), *second, copy])]
        steps += moving([*second, copy], size) * (pieces - 1)
        steps += [*moving([*[collect] * (pieces - 1), *(weights_grad(*each) for each in last)], size), Step([collect])]
    return seconds_of(steps, hardware, Endpoints.over(plan.group.axes, plan.mesh))
