import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import AG, DP, NONE, RS, TP, assert_close, collectives_in, mesh_of, mlp_layer, ring_permutes

import te_cgemm as te

PLAIN = ["gelu", "silu", "relu", "quick_gelu", "squared_relu"]
ACTIVATIONS = [
    *((name,) for name in PLAIN),
    *((name, "linear") for name in (*PLAIN, "sigmoid")),
    ("clamped_silu", "clamped_linear"),
]


@pytest.mark.parametrize("activations", ACTIVATIONS, ids="-".join)
@pytest.mark.sweep
def test_every_activation(activations):
    mlp_layer(activations=activations, gain=4.0).verify(mesh_of(1, 2))  # The gain reaches past the clamps.


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    "op_sets", [(AG, RS), (AG, NONE), (NONE, RS), (NONE, NONE)], ids=["both", "first", "second", "none"]
)
def test_every_pair_of_op_sets(op_sets, explicit):
    mesh, layer = mesh_of(2, 2, explicit=explicit), mlp_layer(op_sets, dot_1_input_axes=(DP, TP, None))
    assert layer.verify(mesh).output_shardings["output"].is_equivalent_to(layer.placed(mesh)["x"].sharding, 3)


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_five_rings_and_no_other_traffic_of_activations(explicit):
    found = collectives_in(mlp_layer().verify(mesh_of(2, 4, explicit=explicit)))
    assert found["collective-permute"] in ring_permutes(4, 5, regathers=True)
    assert found.keys() == {"collective-permute", "all-reduce"}


@pytest.mark.sweep
@settings(max_examples=16)
@given(data=st.data())
def test_any_mesh_shape_and_dtype_matches_the_oracle(data):
    dp, tpsp = data.draw(st.sampled_from([(1, 3), (2, 2), (2, 4), (2, 1), (1, 8)]))
    layer = mlp_layer(
        tokens=tuple(data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=3))),
        hidden=data.draw(st.integers(16, 40)),
        ffn=24 * data.draw(st.integers(1, 3)),
        dtype=data.draw(st.sampled_from(["bfloat16", "float16", "float32"])),
        norm_type=data.draw(st.sampled_from(["layernorm", "rmsnorm"])),
        activations=data.draw(st.sampled_from([("gelu",), ("silu", "linear")])),
        zero_centered_gamma=data.draw(st.booleans()),
        transpose_batch_sequence=data.draw(st.booleans()),
    )
    layer.verify(
        mesh_of(dp, tpsp, explicit=data.draw(st.booleans())), data.draw(st.sampled_from(["pipeline", "ring", "xla"]))
    )


def test_padding_stays_out_of_the_gradients():
    mlp_layer(tokens=(2, 1), epsilon=0.0, dtype="bfloat16").verify(mesh_of(2, 4))


def test_activation_params_and_callables():
    def clamped_gate(x):
        return jnp.minimum(x, 0.5) * jax.nn.sigmoid(3 * jnp.minimum(x, 0.5))

    o, mesh = mlp_layer().operands, mesh_of(1, 2)
    args = o["x"], o["gamma"], None, [o["kernel_1"], o["kernel_2"]], [None, None], "rmsnorm"
    params = {"limit": 0.5, "alpha": 3.0, "glu_linear_offset": 2.0}
    expected = te.layernorm_mlp(*args, activation_type=(clamped_gate, lambda x: jnp.clip(x, -0.5, 0.5) + 2))
    with jax.set_mesh(mesh):
        actual = te.layernorm_mlp(
            *args, activation_type=ACTIVATIONS[-1], activation_params=params, collective_op_sets=(AG, RS)
        )
    assert_close(actual, np.asarray(expected), 1e-5)
