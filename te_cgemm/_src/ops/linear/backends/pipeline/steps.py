"""The pipeline's passes, for the cost model. `lengths` are the rows of each piece on one rank."""

from collections.abc import Sequence
from dataclasses import replace

from te_cgemm._src.core.cost.work import KernelCost, Send, Step
from te_cgemm._src.ops.linear.sizes import GemmSizes


def gather_gemm(sizes: GemmSizes, lengths: Sequence[int]) -> list[Step]:
    outputs = [[sizes.output(sizes.ranks * rows)] for rows in lengths]
    if _flows(sizes):
        outputs[-1] = []  # `gemm_scatter` has it.
    return [*_beside_gathers(sizes, lengths, outputs), *_join(sizes)]


def gemm_scatter(sizes: GemmSizes, lengths: Sequence[int]) -> list[Step]:
    outputs = [[sizes.output(sizes.ranks * rows)] for rows in lengths]
    if _flows(sizes):
        first_product = replace(sizes, gathers=True, features=sizes.first_features)
        outputs[-1].insert(0, first_product.output(sizes.ranks * lengths[-1]))
    # Each piece is scattered beside the GEMM of the next.
    scatters = [_send(sizes, rows, gathered=False) for rows in lengths]
    steps = [Step(kernels, send) for kernels, send in zip([*outputs, []], [None, *scatters], strict=True)]
    return [*_cut(sizes), *steps, Step([sizes.copy(sizes.hidden)])]


def gemm_scatter_grads(sizes: GemmSizes, lengths: Sequence[int]) -> list[Step]:
    gemms = []
    for i, rows in enumerate(lengths):
        accumulator_traffic = 2 * sizes.wgrad_bytes if i else 0
        wgrad = sizes.wgrad(sizes.ranks * rows)._replace(accumulator_traffic=accumulator_traffic)
        gemms.append([sizes.dgrad(sizes.ranks * rows), wgrad])
    last_dgrad = Step([gemms[-1].pop(0)], hides_all_reduce=True)
    # An MLP cuts its input as it computes the activation again, but copies the gradient into the forward pass's pieces.
    copy = _copy_feature_sharded(sizes)
    return [copy, *_beside_gathers(sizes, lengths, gemms), sizes.wgrad_ready, last_dgrad, *_join(sizes)]


def _beside_gathers(sizes: GemmSizes, lengths: Sequence[int], kernels: Sequence[Sequence[KernelCost]]) -> list[Step]:
    """Return steps that run each piece's `kernels` beside the gather of the next."""
    gathers = [_send(sizes, rows, gathered=True) for rows in lengths]
    steps = [Step(beside, send) for beside, send in zip([[], *kernels], [*gathers, None], strict=True)]
    return [Step([sizes.copy(sizes.hidden)]), *steps]


def _send(sizes: GemmSizes, rows: int, gathered: bool) -> Send:
    return replace(sizes, rows=rows).collective(gathered)


def _flows(sizes: GemmSizes) -> bool:
    """Return whether the pieces flow through both GEMMs of an MLP. In FP8 the second may need all for its scale."""
    return not (sizes.in_order or sizes.in_fp8)


def _cut(sizes: GemmSizes) -> list[Step]:
    return [_copy_feature_sharded(sizes)] if sizes.in_order else []


def _join(sizes: GemmSizes) -> list[Step]:
    return [_copy_feature_sharded(sizes)._replace(fuses=True)] if sizes.in_order else []


def _copy_feature_sharded(sizes: GemmSizes) -> Step:
    return Step([sizes.copy(sizes.ranks * sizes.features)])
