"""An interleaved function gives the results and the gradients of the function itself, and really runs in halves."""

from functools import partial

import jax
import jax.numpy as jnp
import mixtures
import numpy as np
import pytest
from blocks import SEQUENCE, assert_same, block, mlp, results_and_gradients, tokens_on, transfers_in, verify, weights_on
from layers import DP, TP, collectives_in, mesh_of, normal, place

import te_cgemm as te
from te_cgemm._src.core.decisions import recording_decisions

pytestmark = pytest.mark.filterwarnings("error:An interleaved")
# An MLP or an attention gathers once forward and twice backward, and scatters once in each pass.
IN_HALVES = np.array([2 * 3, 2 * 2])


@pytest.fixture
def mesh():
    with jax.set_mesh(mesh := mesh_of(2, 2)):
        yield mesh


@pytest.mark.every_jax
@pytest.mark.parametrize(("sequences", "explicit"), [(2, False), (3, True)])
def test_a_block_with_a_mask_and_positions(sequences, explicit):
    mesh = mesh_of(2, 2, explicit=explicit)
    x = tokens_on(mesh, sequences)
    mask = place(normal(1, (len(x), 1, SEQUENCE, SEQUENCE)) > -1, mesh, [DP])
    positions = place(normal(2, x.shape[:2]), mesh, [DP])
    with jax.set_mesh(mesh):
        lowered = verify(lambda wrap: lambda *args: wrap(block)(*args, mask, positions=positions), x, weights_on(mesh))
    assert transfers_in(lowered) == tuple(2 * IN_HALVES)


def gemms_in(lowered):
    return sum("stablehlo.dot_general" in line and "[] x []" not in line for line in lowered.as_text().splitlines())


def scanned(layer):
    return lambda x, stack: jax.lax.scan(lambda x, weights: (layer(x, weights), x.sum(-1)), x, stack)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("use", "before_the_loops"),
    [
        pytest.param(lambda wrap: scanned(jax.checkpoint(wrap(mlp))), 0, id="scan_of_remat_outside"),
        pytest.param(lambda wrap: wrap(scanned(jax.checkpoint(mlp))), 3, id="scan_of_remat_inside"),
    ],
)
def test_a_stack(mesh, use, before_the_loops):
    gathers, scatters = transfers_in(verify(use, tokens_on(mesh, 3), weights_on(mesh, 2)))
    # Remat repeats the gather, and not the scatter, whose result the gradients do not need.
    assert (gathers, scatters) == (IN_HALVES[0] + 2 + before_the_loops, IN_HALVES[1])


@pytest.mark.sweep
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_policy_that_saves_the_layers_results_recomputes_no_gemm(mesh, is_inside):
    remat = partial(jax.checkpoint, policy=te.checkpoint_policies.te_gemms_saveable)
    args = tokens_on(mesh, 2), weights_on(mesh)
    lowered = verify(lambda wrap: wrap(remat(mlp)) if is_inside else remat(wrap(mlp)), *args)
    assert (gemms_in(lowered), transfers_in(lowered)) == (2 * 6, tuple(IN_HALVES))


def test_under_fsdp_each_weight_is_gathered_once_in_a_pass_and_its_gradient_is_summed_once():
    mesh = mesh_of(2, 2, fsdp=2)
    weights = weights_on(mesh)
    weights |= {
        "up": place(normal(1, (16, 40)), mesh, ["fsdp", TP]),
        "down": place(normal(2, (40, 16)), mesh, [TP, "fsdp"]),
    }
    args = tokens_on(mesh, 2), weights
    with jax.set_mesh(mesh):
        lowered = verify(lambda wrap: wrap(mlp), *args)
        with te.use_backend("xla"):
            whole = results_and_gradients(mlp).lower(*args)
    assert transfers_in(lowered) == tuple(transfers_in(whole) + IN_HALVES // 2)
    assert lowered.as_text().count("stablehlo.all_reduce") == whole.as_text().count("stablehlo.all_reduce") > 0


def test_cutting_the_batch_sends_nothing(mesh):
    with te.use_backend("xla"):
        sent = [
            collectives_in(results_and_gradients(function).lower(tokens_on(mesh, 3), weights_on(mesh)).compile())
            for function in (te.interleave(block), block)
        ]
    assert sent[0].keys() == sent[1].keys() == {"all-gather", "reduce-scatter", "all-reduce"}
    assert sent[0]["all-gather"] <= 2 * 2 * 3


MIXING = {
    "dropout": lambda h: h * jax.random.bernoulli(jax.random.key(0), 0.5, h.shape),
    "batch_statistics": lambda h: (h - h.mean((0, 1))) / h.max((0, 1)),
    "mixup": lambda h: h + jnp.roll(h, 1, 0) + h[::-1],
    "running_sum": lambda h: jnp.cumsum(h, 0),
    "row_numbers": lambda h: h * jax.lax.broadcasted_iota(h.dtype, h.shape, 0),
    "first_row": lambda h: h * h[0],
    "all_pairs": lambda h: jnp.einsum("ab,bsf->asf", jnp.einsum("asf,bsf->ab", h, h) / 99, h),
    "flattened_across": lambda h: h.reshape(2, -1, 40)[::-1].reshape(h.shape),
    "sorted": lambda h: jnp.sort(h, 0),
    "gathered": lambda h: h[jnp.arange(len(h)) * 5 % len(h)],
    "unknown": lambda h: jnp.fft.fft(h, axis=0).real,
}


@pytest.mark.filterwarnings("ignore:An interleaved function has transfers")
@pytest.mark.parametrize(
    "name", [*list(MIXING)[:3], *(pytest.param(name, marks=pytest.mark.sweep) for name in list(MIXING)[3:])]
)
def test_what_mixes_sequences_sees_the_whole_batch(mesh, name):
    verify(lambda wrap: wrap(partial(mlp, between=MIXING[name])), tokens_on(mesh, 3), weights_on(mesh))


def test_frozen_weights_get_no_wgrad_and_unused_results_no_cotangent(mesh):
    x, weights = tokens_on(mesh, 2), weights_on(mesh)

    def use(wrap):
        return lambda x: wrap(lambda x: (mlp(x, weights), x.argmax(-1), x.sum(), None))(x)[0]

    assert gemms_in(verify(use, x)) == 2 * 4


def test_without_jit_and_under_vmap(mesh):
    x, weights = tokens_on(mesh, 2), weights_on(mesh)
    assert_same(te.interleave(mlp)(x, weights), mlp(x, weights))
    verify(lambda wrap: jax.vmap(wrap(mlp), (0, None)), jnp.stack([x, 2 * x]), weights)


@pytest.mark.parametrize(
    ("sequences", "backend", "reason"),
    [(1, "auto", "only one sequence"), (2, "ring", 'the backend "ring" is forced'), (2, "off", "is forced")],
)
def test_where_halves_are_ruled_out_it_is_the_function_itself_and_says_why(mesh, sequences, backend, reason):
    args = tokens_on(mesh, sequences), weights_on(mesh)
    with te.use_backend(backend), recording_decisions() as decisions:
        wrapped, bare = (results_and_gradients(function).lower(*args) for function in (te.interleave(mlp), mlp))
    assert (wrapped.as_text() == bare.as_text(), reason in decisions[0].reason) == (True, True)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, weights: jax.lax.cond(x.sum() > 0, mlp, lambda x, _: x, x, weights), "`cond` keeps 2 of them"),
        (lambda x, weights: mlp(jnp.broadcast_to(x.mean(0), x.shape), weights), "mixes sequences keeps 2"),
        (lambda x, weights: jax.debug.print("") or mlp(x, weights), "side effects"),
    ],
    ids=["cond", "mean", "print"],
)
def test_transfers_that_stay_exposed_are_no_secret(mesh, function, cause):
    with pytest.warns(UserWarning, match=f"transfers that nothing hides.*{cause}"):
        verify(lambda wrap: wrap(function), tokens_on(mesh, 2), weights_on(mesh))


def test_bad_calls_name_their_remedy(mesh):
    x, weights = tokens_on(mesh, 2), weights_on(mesh)
    with pytest.raises(TypeError, match="pass a function or a module"):
        te.interleave(x)
    with pytest.raises(TypeError, match="needs an array of"):
        te.interleave(lambda: x)()
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        jax.grad(lambda x: jax.grad(lambda x: te.interleave(mlp)(x, weights).sum())(x).var())(x)


@pytest.mark.parametrize(
    ("hot", "mesh"),
    [pytest.param((), {"dp": 2, "ep": 4}, marks=pytest.mark.sweep), ((0, 1), {"fsdp": 2, "ep": 2, "tpsp": 2})],
)
def test_a_mixture_exchanges_each_half_and_counts_the_whole_batch(hot, mesh):
    given = mixtures.operands((24 if "dp" in mesh else 12, 6), biases=True)
    given = mixtures.favouring(given, *hot) if hot else given
    mesh = mixtures.mesh_with(**mesh)

    def wrap(block):
        return lambda x, **weights: te.interleave(lambda x: block(x=x, **weights))(x)

    received, is_chosen = mixtures.assert_right(given, mesh, wrap, aux_loss_coeff=5.0)
    assert received.sum() == is_chosen.sum()
    with jax.set_mesh(mesh):
        jaxpr = jax.make_jaxpr(lambda given: wrap(partial(te.moe, **mixtures.SMALL))(**given))(given)
    assert "te_cgemm_fence" in str(jaxpr)
