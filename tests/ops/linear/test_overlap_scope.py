"""The relay of `overlap_with` orders the backward pass, and changes no value."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from layers import AG, DP, LAST, RS, TP, assert_close, mesh_of, normal, place

import te_cgemm as te
from te_cgemm._src.core.decisions import recording_decisions

X = normal(0, (4, 14, 24))


class Block(nn.Module):
    overlaps: bool = True
    inner: object = None  # A transformation around the two projections.

    @nn.compact
    def __call__(self, x):
        up, down = (self.param(name, nn.initializers.normal(0.2), (24, 24)) for name in ("up", "down"))

        def attend(x):
            wide = te.dense(x, up, None, LAST, collective_op_set=AG)
            return te.dense(jnp.tanh(wide).cumsum(1), down, None, LAST, collective_op_set=RS)

        mlp, work = te.flax.LayerNormMLP(40, collective_gemm=True), self.inner(attend) if self.inner else attend
        attended, mlp = mlp.overlap_with(work, x) if self.overlaps else (work(x), mlp)
        return x + mlp(x + attended)[0]


def gradients(block, mesh, around=lambda loss: loss):
    variables = nn.unbox(jax.jit(Block(False).init)(jax.random.key(0), place(X, mesh, [DP])))
    loss = around(lambda variables, x: jnp.sin(block.apply(variables, x)).sum())
    with recording_decisions() as decisions:
        return jax.jit(jax.grad(loss, (0, 1)))(variables, place(X, mesh, [DP, TP])), decisions


def batched(loss):
    return lambda variables, x: jax.vmap(loss, (None, 0))(variables, jnp.stack([x, 2 * x])).sum()


def ensemble(loss):
    def stacked(variables, x):
        return jax.vmap(loss, (0, None))(jax.tree.map(lambda each: jnp.stack([each, -each]), variables), x).sum()

    return stacked


@pytest.mark.parametrize(
    ("backend", "explicit", "around"),
    [
        ("auto", False, jax.checkpoint),
        pytest.param("auto", True, jax.jit, marks=pytest.mark.sweep),
        pytest.param("auto", False, batched, marks=pytest.mark.sweep),
        pytest.param("auto", False, ensemble, marks=pytest.mark.sweep),
        pytest.param("pipeline", False, jax.jit, marks=pytest.mark.sweep),
        pytest.param("ring", False, jax.jit, marks=pytest.mark.sweep),
        pytest.param("xla-early", True, jax.jit, marks=pytest.mark.sweep),
    ],
    ids=["remat", "explicit", "vmap", "vmap_over_weights", "pipeline", "ring", "xla-early"],
)
@pytest.mark.sample(3)
def test_the_gradients_stay_the_same(backend, explicit, around):
    with jax.set_mesh(mesh := mesh_of(2, 2, explicit=explicit)), te.use_backend(backend):
        (ours, decisions), (usual, _) = (gradients(Block(each), mesh, around) for each in (True, False))
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), ours, usual)
    assert [each.backward for each in decisions[:2]] == ["xla" if backend == "auto" else backend] * 2


@pytest.mark.sweep
@pytest.mark.parametrize("inner", [jax.checkpoint, jax.jit])
def test_layers_under_a_transformation_of_their_own_stay_out_and_leak_nothing(inner):
    with jax.set_mesh(mesh := mesh_of(2, 2)):
        (ours, decisions), (usual, _) = (gradients(Block(each, inner), mesh) for each in (True, False))
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), ours, usual)
    assert {each.backward for each in decisions} == {"pipeline"}
