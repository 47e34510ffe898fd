"""The grouped GEMMs for Hopper. Tiles lie at fixed rows, so those at a group's edge also hold rows of other groups.

Such rows are left out by selection, and never by a product with zero, so that a NaN stays in its own group.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from te_cgemm._src.kernels.common.bounds import Term, segment_of
from te_cgemm._src.kernels.common.indexing import LINE, Ref, split
from te_cgemm._src.kernels.sm90.grouped_gemm.stages import Stages, is_between, launch, place_of, tile_width
from te_cgemm._src.kernels.sm90.grouped_gemm.tiles import HEIGHT, MULTIPLIERS, TILE


def multiply(x: Any, weights: Any, bounds: jax.Array, contracted: int, dtype: Any, interpret: bool = False) -> Any:
    """A tile is computed once for each group that has rows in it."""
    wanted, x, weights = (len(x), weights.shape[3 - contracted]), _padded(x), _padded(weights)
    rows, columns, depth = len(x), weights.shape[3 - contracted], LINE // x.dtype.itemsize
    width, steps, tops = tile_width(columns, dtype), x.shape[1] // depth, jnp.arange(0, rows, TILE)
    firsts, ends = segment_of(bounds, tops), segment_of(bounds[:-1], tops + TILE - 1) + 1

    def body(stages: Stages, block: jax.Array, x: Ref, weights: Ref, bounds: Ref, *rest: Ref) -> None:
        (firsts, ends, result), (row, column) = rest, place_of(block, rows // TILE, columns // width)
        across = pl.ds(column * width, width)

        def each_group(work: Any) -> jax.Array:
            def one(group: jax.Array, done: jax.Array) -> jax.Array:
                following = done + jnp.where(bounds[group + 1] > bounds[group], steps, 0)
                work(group, done, following)
                return following

            return lax.fori_loop(firsts[row], ends[row], one, jnp.int32(0))

        def load(group: jax.Array, first: jax.Array, following: jax.Array) -> None:
            @pl.loop(first, following)
            def _(step: jax.Array) -> None:
                along = pl.ds((step - first) * depth, depth)
                own = [x.at[pl.ds(row * TILE + each * HEIGHT, HEIGHT), along] for each in range(MULTIPLIERS)]
                stages.load(
                    step, own, weights.at[(group, along, across) if contracted == 1 else (group, across, along)]
                )

        def multiply_all(own: jax.Array) -> None:
            top, kept = row * TILE + own * HEIGHT, stages.result.at[own]

            def operands(a: Ref, b: Ref) -> tuple[Ref, Ref]:
                return a, b if contracted == 1 else b.transpose((1, 0))

            def add(group: jax.Array, first: jax.Array, following: jax.Array) -> None:
                def accumulate(total: Ref) -> jax.Array:
                    pl.loop(first, following)(lambda step: stages.multiply(step, first, own, total, operands))
                    return total[...]

                total = pl.run_scoped(accumulate, plgpu.ACC((HEIGHT, width), jnp.float32)).astype(dtype)
                stages.release(following, first)
                kept[...] = jnp.where(is_between(top, total.shape, bounds[group], bounds[group + 1]), total, kept[...])

            kept[...] = plgpu.layout_cast(jnp.zeros((HEIGHT, width), dtype), plgpu.Layout.WGMMA)
            each_group(add)
            stages.store(own, result.at[pl.ds(top, HEIGHT), across])

        stages.share_out(partial(each_group, load), multiply_all)

    stage = ((HEIGHT, depth), x.dtype), ((depth, width) if contracted == 1 else (width, depth), weights.dtype)
    result = jax.ShapeDtypeStruct((rows, columns), dtype)
    kernel = launch(body, rows // TILE * (columns // width), result, *stage, interpret)
    return kernel(x, weights, bounds, firsts, ends)[: wanted[0], : wanted[1]]


def outer(terms: Sequence[Term], dtype: Any, interpret: bool = False) -> jax.Array:
    """A tile of one group's result stays in registers while that group's rows of all terms pass."""
    wanted = terms[0][0].shape[1], terms[0][1].shape[1]
    terms = [(_padded(left), _padded(right), bounds) for left, right, bounds in terms]
    rows, columns, groups = terms[0][0].shape[1], terms[0][1].shape[1], len(terms[0][2]) - 1
    width = tile_width(columns, dtype)
    tiles = rows // TILE * (columns // width)

    def body(stages: Stages, block: jax.Array, *refs: Ref) -> None:
        group, tile = split(block, tiles)
        row, column = place_of(tile, rows // TILE, columns // width)
        across = pl.ds(column * width, width)

        def each_step(work: Any) -> jax.Array:
            done = jnp.int32(0)
            for left, right, bounds in zip(*(refs[i:-1:3] for i in range(3)), strict=True):
                start, end = bounds[group], bounds[group + 1]
                first = split(start, HEIGHT)[0]
                count = jnp.where(end > start, split(end + HEIGHT - 1, HEIGHT)[0] - first, 0)
                pl.loop(done, done + count)(partial(work, left, right, start, end, first - done))
                done += count
            return done

        def load(left: Ref, right: Ref, start: Any, end: Any, offset: jax.Array, step: jax.Array) -> None:
            along = pl.ds((offset + step) * HEIGHT, HEIGHT)
            own = [left.at[along, pl.ds(row * TILE + each * HEIGHT, HEIGHT)] for each in range(MULTIPLIERS)]
            stages.load(step, own, right.at[along, across])

        def multiply_all(own: jax.Array) -> None:
            def add(total: Ref, left: Ref, right: Ref, start: Any, end: Any, offset: Any, step: jax.Array) -> None:
                operands = partial(_without_strangers, stages, own, (offset + step) * HEIGHT, start, end)
                stages.multiply(step, 0, own, total, operands)

            def accumulate(total: Ref) -> tuple[jax.Array, jax.Array]:
                return each_step(partial(add, total)), total[...]

            steps, total = pl.run_scoped(accumulate, plgpu.ACC((HEIGHT, width), jnp.float32))
            stages.release(steps, 0)
            stages.result[own] = total.astype(dtype)
            stages.store(own, refs[-1].at[group, pl.ds(row * TILE + own * HEIGHT, HEIGHT), across])

        stages.share_out(partial(each_step, load), multiply_all)

    result, operand = jax.ShapeDtypeStruct((groups, rows, columns), dtype), terms[0][0].dtype
    kernel = launch(body, groups * tiles, result, ((HEIGHT, HEIGHT), operand), ((HEIGHT, width), operand), interpret)
    return kernel(*jax.tree.leaves(terms))[:, : wanted[0], : wanted[1]]


def _without_strangers(stages: Stages, own: Any, top: Any, start: Any, end: Any, a: Ref, b: Ref) -> tuple[Ref, Ref]:
    def clear(strip: Ref) -> None:
        values = plgpu.layout_cast(strip[...], plgpu.Layout.WGMMA)
        strip[...] = jnp.where(is_between(top, values.shape, start, end), values, jnp.zeros_like(values))

    @pl.when((top < start) | (top + HEIGHT > end))
    def _() -> None:
        clear(a)
        for number in range(b.shape[1] // HEIGHT):
            pl.when(own == number % MULTIPLIERS)(partial(clear, b.at[:, pl.ds(number * HEIGHT, HEIGHT)]))
        stages.meet()

    return a.transpose((1, 0)), b


def _padded(matrices: jax.Array) -> jax.Array:
    return jnp.pad(matrices, [(0, 0)] * (matrices.ndim - 2) + [(0, -length % TILE) for length in matrices.shape[-2:]])
