"""qwix patches JAX's dots to add adapters or to quantize. It gets the same from a hooked layer as from a plain one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
import qwix
from flax import nnx
from layers import AG, DP, LAST, RS, TP, assert_close, mesh_of, normal

import te_cgemm as te

pytestmark = pytest.mark.filterwarnings("ignore:.*qwix intercepts its dot", "ignore::DeprecationWarning")
X = normal(0, (2, 16, 16))
GATHER, SCATTER = te.collective_dot_general(AG.forward), te.collective_dot_general(RS.forward)


def lora(module_path):
    return qwix.LoraProvider(module_path=module_path, rank=4, alpha=2.0, lora_b_initializer=nn.initializers.normal(1))


class Mlp(nnx.Module):
    def __init__(self, hooked):
        rngs, einsum = nnx.Rngs(0), te.collective_einsum(AG.forward) if hooked else jnp.einsum
        self.gate = nnx.Einsum("bsh,fh->bsf", (32, 16), einsum_op=einsum, rngs=rngs)
        self.up = nnx.Linear(16, 32, dot_general=GATHER if hooked else jax.lax.dot_general, rngs=rngs)
        self.down = nnx.Linear(32, 16, dot_general=SCATTER if hooked else jax.lax.dot_general, rngs=rngs)

    def __call__(self, x):
        gate, up = te.share_gather(x, self.gate, self.up)
        return self.down(nnx.silu(gate) * up)


def nnx_step(model):
    graph, state, rest = nnx.split(model, nnx.LoRAParam, ...)
    return jax.jit(jax.value_and_grad(lambda state: jnp.sin(nnx.merge(graph, state, rest)(X)).sum())), state


def assert_same(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize(
    ("provider", "adapters", "permutes"),
    [
        (lambda: lora(".*"), 6, 0),
        (lambda: lora("gate|up"), 4, 2),
        (lambda: qwix.PtqProvider([qwix.QuantizationRule(weight_qtype="int8")]), 0, 0),
    ],
    ids=["lora", "lora_on_some", "quantized_weights"],
)
def test_nnx(provider, adapters, permutes):
    with jax.set_mesh(mesh_of(2, 2)):
        plain, hooked = (qwix.quantize_model(Mlp(hooked), provider(), X, rngs=nnx.Rngs(1)) for hooked in (False, True))
        (plain_step, state), (step, hooked_state) = nnx_step(plain), nnx_step(hooked)
        assert len(jax.tree.leaves(hooked_state)) == adapters
        assert ("te_cgemm" in str(step.trace(hooked_state).jaxpr)) == bool(permutes)
        assert_same(step(hooked_state), plain_step(state))


class Linen(nn.Module):
    options: tuple = ()

    @nn.compact
    def __call__(self, x):
        return nn.Dense(32, **dict(self.options))(x)


def test_linen_with_variables_that_were_made_without_a_mesh():
    plain, hooked = (
        qwix.apply_lora_to_model(Linen(options), lora(".*")) for options in ((), (("dot_general", GATHER),))
    )
    variables = hooked.init(jax.random.key(0), X)
    assert len(jax.tree.leaves(variables)) == 4
    with jax.set_mesh(mesh_of(2, 2)), pytest.warns(UserWarning, match="no overlap: qwix intercepts its dot"):
        grads = [
            jax.jit(jax.grad(lambda v, m=model: jnp.sin(m.apply(v, X)).sum()))(variables) for model in (hooked, plain)
        ]
    assert_same(*grads)


class Around(nn.Module):
    function: object

    @nn.compact
    def __call__(self, x):
        return self.function(x)


def in_a_shard_map(x):
    def layer(x, kernel):
        return GATHER(x, kernel, (LAST, ((), ())))

    return jax.shard_map(layer, in_specs=(jax.P(DP, TP), jax.P(None, TP)), out_specs=jax.P(DP, None, TP))(x, X[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: te.flax.LayerNormMLP(32, collective_gemm=True)(x),
        lambda x: te.flax.MoEBlock(intermediate_size=8)(x),
        lambda x: nn.Dense(32, dot_general_cls=te.flax.make_dot_general_cls(None, AG.forward))(x),
        te.autocast(True)(lambda x: nn.Dense(32, dot_general=GATHER)(x)),
        te.use_backend("ring")(lambda x: nn.Dense(32, dot_general=GATHER)(x)),
        in_a_shard_map,
    ],
    ids=["our_layer", "our_mixture", "hook_class", "fp8", "forced_backend", "shard_map"],
)
def test_what_cannot_hand_over_its_dot_refuses_by_name(function):
    model = qwix.apply_lora_to_model(Around(function), lora(".*"))
    with jax.set_mesh(mesh_of(2, 2)), pytest.raises(NotImplementedError, match="qwix"):
        jax.eval_shape(model.init, jax.random.key(0), X)


def test_any_other_library_that_replaces_dot_general_gets_the_dot_too(monkeypatch):
    original = jax.lax.dot_general
    monkeypatch.setattr(jax.lax, "dot_general", lambda *args, **options: 2 * original(*args, **options))
    with jax.set_mesh(mesh_of(2, 2)), pytest.warns(UserWarning, match="intercepts its dot"):
        assert_close(GATHER(X, X[0], (((2,), (0,)), ((), ()))), 2 * X @ X[0], 1e-5)
