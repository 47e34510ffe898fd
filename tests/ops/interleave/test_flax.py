"""Under `interleave`, Flax's variables, random streams and FP8 state end up as they do without it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from blocks import HIDDEN, assert_same, tokens_on
from flax import nnx
from flax_block import GATHER, SCATTER
from layers import mesh_of

import te_cgemm as te

pytestmark = pytest.mark.filterwarnings("error:An interleaved", "ignore:Using 'Module.sow")


@pytest.fixture(autouse=True)
def x():
    with jax.set_mesh(mesh := mesh_of(2, 2)), jax.default_matmul_precision("highest"):
        yield tokens_on(mesh, 3)


def unchanged(function):
    return function


def assert_takes_turns(step, *args):
    assert "te_cgemm_fence" in str(jax.make_jaxpr(step)(*args))


class LinenBlock(nn.Module):
    wrap: object

    @nn.compact
    def __call__(self, x):
        def block(x):
            normed = nn.BatchNorm(use_running_average=False)(x)
            inner = nn.Dropout(0.5, deterministic=False)(nn.Dense(24, dot_general=GATHER)(normed))
            self.sow("intermediates", "inner", inner)
            return x + nn.Dense(HIDDEN, dot_general=SCATTER)(inner)

        return nn.Dropout(0.5, deterministic=False)(self.wrap(block)(self.wrap(block)(x)))


@pytest.mark.every_jax
def test_linen_with_dropout_batch_statistics_and_sown_values(x):
    def step_of(wrap):
        def loss(params, variables):
            options = {"rngs": {"dropout": jax.random.key(1)}, "mutable": ["batch_stats", "intermediates"]}
            y, changed = LinenBlock(wrap).apply(variables | {"params": params}, x, **options)
            return jnp.sin(y).sum(), changed

        return jax.jit(lambda variables: jax.grad(loss, has_aux=True)(variables["params"], variables))

    ours, variables = (jax.jit(LinenBlock(wrap).init)(jax.random.key(0), x) for wrap in (te.interleave, unchanged))
    assert jax.tree.all(jax.tree.map(jnp.array_equal, ours, variables))
    assert_same(step_of(te.interleave)(variables), step_of(unchanged)(variables), 1e-4)
    assert_takes_turns(step_of(te.interleave), variables)


class NnxBlock(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(HIDDEN, rngs=rngs)
        self.up = nnx.Linear(HIDDEN, 24, dot_general=GATHER, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.down = nnx.Linear(24, HIDDEN, dot_general=SCATTER, rngs=rngs)

    def __call__(self, x):
        inner = self.dropout(self.up(self.norm(x)))
        self.sow(nnx.Intermediate, "inner", inner)
        return x + self.down(inner)


USES = {
    "module": lambda wrap, block, x: wrap(block)(x),
    "method": lambda wrap, block, x: wrap(block.__call__)(x),
    "argument": lambda wrap, block, x: wrap(lambda block, x: block(x))(block, x),
}


@pytest.mark.parametrize(
    "use", ["module", *(pytest.param(use, marks=pytest.mark.sweep) for use in ("method", "argument"))]
)
def test_nnx_with_dropout_batch_statistics_and_sown_values(x, use):
    def outcome(wrap):
        block = NnxBlock()
        grads = nnx.jit(nnx.grad(lambda block: jnp.sin(USES[use](wrap, block, x)).sum()))(block)
        return grads, nnx.state(block, nnx.Not(nnx.RngKey))

    assert_same(outcome(te.interleave), outcome(unchanged), 1e-4)


def test_a_bare_variable_is_no_batch_and_other_arguments_are_not_copied(x):
    def add_to(total, x, seen):
        total[...] += x.sum(0)
        seen.append("called")
        return x

    total, seen = nnx.Variable(jnp.zeros(x.shape[1:])), []
    te.interleave(add_to)(total, x, seen)
    assert (jnp.allclose(total[...], x.sum(0), atol=1e-5), seen) == (True, ["called"])


def test_changes_that_cannot_be_brought_out_of_an_nnx_module_are_refused(x):
    block = NnxBlock()
    with pytest.raises(TypeError, match=r"closes over\. Pass the module"):
        te.interleave(lambda x: block(x))(x)

    def counting(x, layer):
        layer.calls = 1
        return layer(x)

    with pytest.raises(TypeError, match="changes a plain attribute"):
        te.interleave(counting)(x, block.up)


@pytest.mark.parametrize("recipe", [te.recipe.Float8CurrentScaling(), te.recipe.DelayedScaling(amax_history_len=4)])
@pytest.mark.sweep
def test_fp8_scales_and_state_are_those_of_the_whole_batch(x, recipe):
    x *= jnp.arange(1, 7)[:, None, None] ** 2  # Halves with scales of their own would round otherwise.
    layer = te.flax.LayerNormMLP(32, collective_gemm=True)

    def step_of(wrap):
        def loss(variables, x):
            y, _ = wrap(lambda x: layer.apply(variables, x))(x)
            return (y * x).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))

    with te.autocast(True, recipe):
        variables = nn.unbox(layer.init(jax.random.key(0), x))
        assert_same(step_of(te.interleave)(variables, x), step_of(unchanged)(variables, x), 1e-4)
        assert_takes_turns(step_of(te.interleave), variables, x)
