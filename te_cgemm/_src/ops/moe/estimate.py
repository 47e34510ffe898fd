"""The modelled time of the experts' two passes, for an exchange in a given number of pieces."""

import functools

from te_cgemm._src.core.cost.model import seconds_of
from te_cgemm._src.core.cost.transfers import Endpoints
from te_cgemm._src.core.cost.work import KernelCost, Send, Step
from te_cgemm._src.hardware.calibration import CollectiveKind
from te_cgemm._src.hardware.figures import Hardware
from te_cgemm._src.ops.moe.plan import ExpertPlan
from te_cgemm._src.ops.moe.rule import load_of

_SMALL_KERNELS = 8  # What a piece adds for its indices and weights, in both passes.


@functools.lru_cache(256)
def estimated_seconds(plan: ExpertPlan, in_fp8: bool, hardware: Hardware, pieces: int) -> float:
    hidden, ffn = plan.hidden, plan.ffn
    peers = plan.group.size
    itemsize = plan.dtype.itemsize
    operand_size = 1 if in_fp8 else itemsize
    rows = peers * plan.buffers(pieces).piece_rows  # In one piece's buffer.
    load = load_of(plan, pieces)

    def gemm(k: int, n: int) -> KernelCost:
        return load.multiply_annotation(k, n, operand_size, itemsize).cost

    def wgrad(k: int, n: int) -> KernelCost:
        return load.times(pieces).outer_annotation(k, n, itemsize, plan.local_experts * k * n * itemsize).cost

    def all_to_all(entry_bytes: int) -> Send:
        return Send(CollectiveKind.ALL_TO_ALL, rows * hidden * entry_bytes * (peers - 1) // peers)

    dispatch = all_to_all(operand_size)
    combine = all_to_all(itemsize)
    copy = KernelCost(2 * rows * hidden * itemsize)
    activation = KernelCost(3 * rows * ffn * itemsize)
    weighted_sum = KernelCost(rows * hidden * itemsize + 8 * plan.local_tokens * hidden / pieces)

    def one_pass(
        first_gemm: KernelCost,
        second_half: list[KernelCost],
        early_wgrads: list[KernelCost],
        late_wgrads: list[KernelCost],
    ) -> list[Step]:
        """Each piece's first GEMM hides the next dispatch, and its second half the combine of the piece before."""
        later = range(pieces - 1)
        return [
            Step([copy]),
            Step([copy] if pieces > 1 else [], dispatch),
            *(Step([copy, first_gemm, copy], dispatch) for _ in later),
            Step([copy, first_gemm, *early_wgrads, *second_half, copy]),
            *(Step([*second_half, copy], combine) for _ in later),
            Step([*(weighted_sum for _ in later), *late_wgrads], combine),
            Step([weighted_sum]),
        ]

    steps = [
        Step([KernelCost(0)] * _SMALL_KERNELS * pieces),
        *one_pass(gemm(hidden, 2 * ffn), [activation, gemm(ffn, hidden)], [], []),
        *one_pass(
            gemm(hidden, ffn),
            [activation, activation, gemm(2 * ffn, hidden)],
            [wgrad(ffn, hidden)],
            [wgrad(hidden, 2 * ffn)],
        ),
    ]
    return seconds_of(steps, hardware, Endpoints.over(plan.group.axes, plan.mesh))
