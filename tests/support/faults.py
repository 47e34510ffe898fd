"""Faults to plant in the library, for the check to find. As a script, it runs the command line with one of them."""

import sys

import jax
import jax.numpy as jnp
import pytest

from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.ops.linear import on_backends, rule
from te_cgemm._src.ops.linear.api import layernorm_mlp
from te_cgemm._src.ops.linear.backends.pipeline import backend as pipeline
from te_cgemm._src.ops.linear.backends.pipeline.backend import Pipeline
from te_cgemm._src.ops.linear.backends.ring import backend as ring
from te_cgemm._src.ops.linear.backends.ring.backend import Ring
from te_cgemm._src.ops.linear.backends.ring.chunks import Chunks
from te_cgemm._src.ops.moe import rule as moe_rule
from te_cgemm._src.ops.moe.queues import Queues
from te_cgemm._src.ops.moe.routing import TopKRouter

DP, TP = "data", "tensor_sequence"


def _wrap(patch, owner, name, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **named: change(original(*args, **named), *args))


def _on_device(dp, tpsp):
    return (jax.lax.axis_index(DP) == dp) & (jax.lax.axis_index(TP) == tpsp)


def zero_gradient(patch):
    _wrap(patch, Ring, "gather_gemm_grads", lambda grads, *_: (grads[0], 0 * grads[1]))


def negated_gradient(patch):
    _wrap(patch, Ring, "gather_gemm_grads", lambda grads, *_: (-grads[0], grads[1]))


def chunks_swapped(patch):
    _wrap(patch, Chunks, "owner", lambda owner, *_: jnp.where(owner < 2, 1 - owner, owner))


def pieces_swapped(patch):
    """The first and the last piece of a seq-sharded value change places."""
    _wrap(patch, Pipeline, "_cut_seq_sharded", lambda pieces, *_: (pieces[-1], *pieces[1:-1], pieces[0]))


def pieces_in_place_of_ranks(patch):
    """The gathered pieces are joined as they came, and not rank by rank."""

    def joined(pieces, outer):
        return (jnp.concatenate([piece.reshape(outer, -1, piece.shape[2]) for piece in pieces], axis=1),)

    patch.setattr(pipeline, "_joined", joined)


def wgrad_of_the_last_piece_only(patch):
    accumulate = pipeline._accumulate_wgrad
    patch.setattr(pipeline, "_accumulate_wgrad", lambda ctx, total, x, dy: accumulate(ctx, None, x, dy))


def partial_sum_dropped(patch):
    _wrap(patch, Collectives, "permute", lambda chunk, _, __, distance: chunk * (distance != 1))


def mean_for_sum(patch):
    _wrap(patch, ring, "_total", lambda total, ctx, _: total / ctx.ranks)


def bias_added_tp_times(patch):
    add_bias = on_backends.add_bias
    patch.setattr(on_backends, "add_bias", lambda y, bias: add_bias(y, bias * jax.lax.axis_size(TP)))


def gamma_not_summed_over_tpsp(patch):
    normalize = layernorm_mlp.normalize

    def faulty(x, gamma, *rest):
        first_shard = jnp.arange(x.shape[1])[:, None] < x.shape[1] // jax.sharding.get_abstract_mesh().shape[TP]
        return jnp.where(first_shard, normalize(x, gamma, *rest), normalize(x, jax.lax.stop_gradient(gamma), *rest))

    patch.setattr(layernorm_mlp, "normalize", faulty)


def dp_sum_missing(patch):
    to_gradients = rule.to_gradients
    patch.setattr(
        rule, "to_gradients", lambda *args: to_gradients(*args[:-1], args[-1] * (jax.lax.axis_index(DP) == 0))
    )


def one_rank_wrong(patch):
    _wrap(patch, Ring, "gemm_scatter", lambda y, *_: jnp.where(_on_device(1, 0), y * 2, y))


def one_nan(patch):
    _wrap(patch, Ring, "gemm_scatter", lambda y, *_: y.at[0, 3, 5].multiply(jnp.where(_on_device(1, 1), jnp.nan, 1)))


def one_token_at_the_wrong_expert(patch):
    """The first two rows that device 0 sends to different devices change places."""

    def swap(window, queues, first, length, rows):
        slots = window.assignment_of_slot
        swapped = slots.at[jnp.array([0, rows])].set(slots[jnp.array([rows, 0])])
        return window._replace(assignment_of_slot=jnp.where(_on_device(0, 0) & (queues.rank == 0), swapped, slots))

    _wrap(patch, Queues, "window", swap)


def one_token_dropped(patch):
    def drop(window, queues, *_):
        is_spared = ~_on_device(1, 0) | (queues.rank == 0)
        holds = window.holds_assignment
        return window._replace(holds_assignment=holds.at[5, 0].set(holds[5, 0] & is_spared))

    _wrap(patch, Queues, "window", drop)


def weight_applied_twice(patch):
    _wrap(patch, TopKRouter, "weigh", lambda weights, *_: weights * weights)


def overflow_dropped(patch):
    patch.setattr(moe_rule, "_add_overflow_rounds", lambda experts, queues, pipeline, total, one_round: total)


def aux_loss_without_gradient(patch):
    _wrap(patch, TopKRouter, "shares", lambda shares, *_: jax.lax.stop_gradient(shares))


if __name__ == "__main__":
    from te_cgemm._src.tools.commands import main

    globals()[sys.argv.pop(1)](pytest.MonkeyPatch())
    main()
