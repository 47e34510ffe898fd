"""A step with its collectives on, against the same step with them off."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from layers import AG, DP, RS, TP, mesh_of, normal, place

import te_cgemm as te

GATHER, SCATTER = te.collective_dot_general(AG.forward), te.collective_dot_general(RS.forward)
X = normal(0, (4, 16, 32))
GEMM_FLOPS = 2 * X.size * 64


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.gelu(nn.Dense(64, use_bias=False, dot_general=GATHER, name="up")(x))
        return x + nn.Dense(32, use_bias=False, dot_general=SCATTER, name="down")(y)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(32, 64, use_bias=False, dot_general=GATHER, rngs=rngs)
        self.down = nnx.Linear(64, 32, use_bias=False, dot_general=SCATTER, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.gelu(self.up(x)))


def explained(apply, params, mesh, batch=DP):
    params = jax.tree.map(lambda a: place(a, mesh, [None, TP] if a.shape[0] == 32 else [TP]), params)
    with jax.set_mesh(mesh):
        step = jax.value_and_grad(lambda *args: jnp.sin(apply(*args)).sum(), (0, 1))
        return te.explain(step, params, place(X, mesh, [batch, TP]))


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_the_first_screen_has_the_verdict_and_a_row_for_each_layer_under_its_name(kind):
    if kind == "linen":
        model, prefix = nn.Sequential([Block(), Block(), Block()]), "Sequential/layers_*"
        apply, params = model.apply, model.init(jax.random.key(0), X)
    else:
        graph, params = nnx.split(nnx.Sequential(*(NnxBlock(nnx.Rngs(0)) for _ in range(3))))
        apply, prefix = lambda params, x: nnx.merge(graph, params)(x), "layers_*"
    explanation = explained(apply, params, mesh_of(2, 4))
    report, lines = explanation.to_json(), str(explanation).splitlines()
    rows = [
        (row["name"], row["count"], row["backends"], row["flops"], row["plain_flops"]) for row in report["by_layer"]
    ]
    flops = 3 * 3 * GEMM_FLOPS // 8
    names = [f"{prefix}/up/all_gather", f"{prefix}/down/reduce_scatter"]
    assert rows[:2] == [(name, 3, ["pipeline"], flops, flops) for name in names]
    assert (explanation.flops, explanation.plain.flops, explanation.repeats_work) == (2 * flops, 2 * flops, False)
    assert not any(each.backend for each in explanation.plain.collectives)
    assert lines[0].startswith("NO VERDICT")
    assert [row[0] for row in rows[2:]] == ["everything else"]
    assert len(lines) <= 24
    assert explanation.details().count("reduce-scatter") >= 3 * (4 + 1)


def test_repeated_work_stands_out_and_fails_the_assertion():
    mesh = jax.make_mesh((4, 2), ("spare", TP), (jax.sharding.AxisType.Auto,) * 2)
    arguments = Block().apply, Block().init(jax.random.key(0), X), mesh, "spare"
    with te.use_backend("ring"), pytest.warns(UserWarning, match="'spare'"):
        wasteful = explained(*arguments)
    assert str(wasteful).startswith("REPEATED WORK: each device does 4.00 times")
    assert str(wasteful).count("4.0 TIMES THE FLOPS") == 2
    with pytest.raises(AssertionError, match="repeats work"):
        wasteful.assert_overlapped(max_exposed=1)
    with pytest.warns(UserWarning, match="'spare'"):
        left = explained(*arguments)
    assert str(left).startswith("NO GAIN")
    assert "left to XLA, because its GEMMs would be repeated over the mesh axis 'spare'" in str(left)
    with pytest.raises(AssertionError, match="no ring"):
        left.assert_overlapped()


def test_the_verdict_says_what_it_compared_with_and_flags_a_yardstick_that_repeats_work():
    mesh = mesh_of(1, 4)
    x, kernel = place(X, mesh, []), place(normal(1, (32, 64)), mesh, [])  # With our layer off, nothing is shared out.

    def ours(x, kernel):
        return GATHER(x, kernel, (((2,), (0,)), ((), ())))

    def shared_out(x, kernel):
        return x @ jax.lax.with_sharding_constraint(kernel, jax.P(None, TP))

    with jax.set_mesh(mesh), te.use_backend("xla"):
        alone, wasteful, fair = (te.explain(ours, x, kernel, baseline=step) for step in (None, jnp.matmul, shared_out))
    assert str(alone).startswith("NO VERDICT: with our layers off, each device does 4.00 times the arithmetic")
    assert "4.0 TIMES THE FLOPS IN PLAIN XLA" in str(alone)
    assert "REPEATED WORK in your baseline: each device does 4.00 times" in str(wasteful)
    assert "times the speed of your baseline" in str(fair).splitlines()[0]
    assert (fair.flops, fair.plain_repeats_work, alone.plain_repeats_work) == (fair.plain.flops, False, True)
