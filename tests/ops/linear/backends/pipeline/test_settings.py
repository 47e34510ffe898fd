"""What the shared suite cannot know of: passes that are cut differently, and the collectives of each piece."""

import json

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import (
    AG,
    DP,
    LAST,
    RS,
    TP,
    assert_close,
    call_of,
    collectives_in,
    dense_layer,
    mesh_of,
    mlp_layer,
    normal,
    place,
)

import te_cgemm as te
from te_cgemm._src.core.choice import BackendConfig, everywhere
from te_cgemm._src.core.decisions import recording_decisions
from te_cgemm._src.core.dispatch import use_choices
from te_cgemm._src.ops.linear.backends.pipeline.cuts import Cut

PIPELINES = st.builds(Cut, st.integers(1, 5), st.integers(1, 100), st.integers(1, 100)).map(
    lambda cut: BackendConfig("pipeline", cut.tuning)
)


def in_pieces(*settings):
    return BackendConfig("pipeline", Cut(*settings).tuning)


def results_of(layer, mesh, choice):
    with jax.set_mesh(mesh), use_choices({call_of(layer, mesh).key: choice}), jax.default_matmul_precision("highest"):
        return jax.jit(layer.step)(layer.placed(mesh))


@settings(max_examples=6)
@given(st.tuples(*[st.tuples(PIPELINES, PIPELINES)] * 2), st.sampled_from([(2, 2), (1, 3)]))
def test_an_mlp_whose_four_passes_are_each_cut_in_their_own_way(choice, mesh):
    layer = mlp_layer()
    layer.assert_matches(results_of(layer, mesh_of(*mesh), choice))


@pytest.mark.parametrize(
    "recipe", [te.recipe.MXFP8BlockScaling(), te.recipe.Float8CurrentScaling()], ids=["mxfp8", "current"]
)
def test_fp8_gives_the_results_of_the_whole_however_it_is_cut(recipe):
    with te.autocast(True, recipe):
        sets = te.QuantizerFactory.create_set(2, fp8_recipe=recipe)
        layer = mlp_layer(tokens=(2, 192), hidden=32, ffn=64, quantizer_sets=sets)
        cut = ((in_pieces(3, 25, 25), in_pieces()), (in_pieces(3, 25, 25), in_pieces(2, 50, 100)))
        ours, whole = (results_of(layer, mesh_of(1, 2), choice) for choice in (cut, everywhere("xla", 2)))
    for name, expected in whole.items():
        assert_close(ours[name], expected, 1e-4, name)


def test_layers_that_share_a_gather_send_each_piece_once_and_nothing_is_resharded():
    gather, scatter = (te.collective_dot_general(op_set.forward) for op_set in (AG, RS))
    dims = ((2,), (0,)), ((), ())

    def mlp(x, gate, up, down):
        gate, up = te.share_gather(x, lambda x: gather(x, gate, dims), lambda x: gather(x, up, dims))
        return scatter(jax.nn.silu(gate) * up, down, dims)

    mesh = mesh_of(2, 4)
    operands = [((4, 32, 16), [DP, TP]), ((16, 24), [None, TP]), ((16, 24), [None, TP]), ((24, 16), [TP])]
    operands = [place(normal(0, shape), mesh, spec) for shape, spec in operands]
    with jax.set_mesh(mesh), te.use_backend("pipeline"):
        compiled = jax.jit(jax.grad(lambda *args: jnp.sin(mlp(*args)).sum(), (0, 1, 2, 3))).lower(*operands).compile()
    found = collectives_in(compiled)
    # Four pieces of x, of y and of dy. The backward pass gathers x and scatters its gradient whole.
    assert (found["all-gather"], found["reduce-scatter"], len(found)) == (4 + 4 + 1, 4 + 1, 3)


def test_a_saved_cut_is_followed(tmp_path, monkeypatch):
    layer, mesh = dense_layer(RS), mesh_of(1, 2)

    def decided():
        with jax.set_mesh(mesh), recording_decisions() as decisions:
            program = jax.make_jaxpr(lambda x, kernel: te.dense(x, kernel, None, LAST, collective_op_set=RS))
            return str(program(layer.operands["x"], layer.operands["kernel"])).count("reduce_scatter["), decisions[0]

    scatters, decision = decided()
    entry = {"call": json.loads(decision.call.key), "backends": [["pipeline"] * 2], "tunings": [[{"pieces": 6}, {}]]}
    te.winners.save(tmp_path / "winners", [entry])
    monkeypatch.setenv("TE_CGEMM_WINNERS", str(tmp_path / "winners"))
    assert (scatters, decided()[0]) == (4, 6)
