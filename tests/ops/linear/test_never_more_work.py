"""With us, a device does no more arithmetic than in plain JAX, and gathers nothing that plain JAX leaves sharded."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from layers import AG, DP, LAST, RS, TP, assert_close, mesh_of, normal, place

import te_cgemm as te
from te_cgemm._src.tools import hlo
from te_cgemm._src.tools.explain.timeline import simulate

HIDDEN, FFN, EXTRA = 32, 128, "extra"
TRANSFORMS = {
    "none": lambda mlp: mlp,
    "remat": jax.checkpoint,
    "scan": lambda mlp: lambda x, *weights: jax.lax.scan(lambda x, _: (mlp(x, *weights), None), x, length=2)[0],
}


@dataclass(frozen=True)
class Case:
    """An MLP on a mesh of DP, TPSP and an extra axis that `splits` something, of which the layers may be `told`."""

    sizes: tuple = (2, 2, 2)
    splits: str = "nothing"
    told: bool = False
    explicit: bool = False
    batch: int = 8
    sequence: int = 16
    transform: str = "none"

    @property
    def mesh(self):
        kinds = (AxisType.Explicit if self.explicit else AxisType.Auto,) * 3
        return jax.make_mesh(self.sizes, (DP, EXTRA, TP), kinds, devices=jax.devices()[: math.prod(self.sizes)])

    def axes(self, what, usual):
        return (usual, EXTRA) if self.splits == what else usual

    def operands(self):
        stages, over = ((self.sizes[1],), [EXTRA]) if self.splits == "stages" else ((), [])
        ffn, stored = self.axes("features", TP), EXTRA if self.splits == "weights and batch" else None
        batch = (DP, EXTRA) if "batch" in self.splits else DP
        shapes = (self.batch, self.sequence, HIDDEN), (HIDDEN, FFN), (FFN, HIDDEN)
        specs = [batch, TP], [stored, ffn], [ffn, stored]
        return [
            place(normal(seed, stages + shape, scale=0.2), self.mesh, over + spec)
            for seed, (shape, spec) in enumerate(zip(shapes, specs, strict=True))
        ]

    def step(self, first, second):
        operands = self.operands()
        own = [jax.P(*each.sharding.spec[self.splits == "stages" :]) for each in operands]
        wide = jax.P(own[0][0], None, own[1][1])

        def mlp(x, up, down):
            dims = ((2,), (0,)), ((), ())
            inner = jnp.tanh(first(x, up, dims, out_sharding=wide if self.explicit else None))
            return x + second(inner, down, dims, out_sharding=own[0] if self.explicit else None)

        apply = TRANSFORMS[self.transform](mlp)
        if self.splits == "stages":
            apply = jax.vmap(apply, spmd_axis_name=EXTRA if self.told and not self.explicit else None)
        grads = jax.grad(lambda *args: jnp.sin(apply(*args)).sum(), (0, 1, 2))
        role = {"batch": "ep_resource", "weights and batch": "fsdp_resource"}.get(self.splits, "pp_resource")
        resource = te.MeshResource(dp_resource=DP, tpsp_resource=TP, **{role: EXTRA} if self.told else {})
        with jax.set_mesh(self.mesh), te.autocast(mesh_resource=resource):
            compiled = (
                jax.jit(grads, out_shardings=tuple(each.sharding for each in operands)).lower(*operands).compile()
            )
        timeline = simulate(hlo.parse(compiled.as_text().splitlines()), te.Hardware(), self.mesh.shape)
        return compiled(*operands), timeline

    @property
    def is_understood(self):
        """Whether the layers have all that they need to overlap."""
        dp, extra, tpsp = self.sizes
        seen = self.told and not self.explicit if self.splits == "stages" else self.explicit or self.told
        parts = dp * (extra if "batch" in self.splits else 1)
        fits = tpsp > 1 and self.batch % parts == 0 and self.sequence % tpsp == 0
        is_idle = extra == 1 and not (self.explicit and self.splits == "stages")
        return fits and (is_idle or (seen and self.splits not in ("nothing", "features")))


HOOKS = te.collective_dot_general(AG.forward), te.collective_dot_general(RS.forward)
CASES = st.builds(
    Case,
    sizes=st.sampled_from([(2, 2, 2), (1, 2, 4), (1, 4, 2), (2, 1, 4), (2, 4, 1)]),
    splits=st.sampled_from(["nothing", "batch", "weights and batch", "features", "stages"]),
    told=st.booleans(),
    explicit=st.booleans(),
    batch=st.sampled_from([8, 8, 1]),
    sequence=st.sampled_from([16, 16, 1, 6]),
    transform=st.sampled_from(list(TRANSFORMS)),
)


@pytest.mark.sweep
@settings(max_examples=20)
@given(CASES)
@example(Case((1, 8, 1), "features"))
@example(Case(splits="batch"))
@example(Case(splits="batch", told=True))
@example(Case(splits="stages"))
@example(Case(splits="stages", told=True, transform="scan"))
@example(Case(splits="stages", explicit=True, transform="remat"))
@example(Case((1, 1, 8), sequence=1))
def test_flops_bytes_and_gradients_against_plain_jax(case):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        grads, ours = case.step(*HOOKS)
    expected, plain = case.step(jax.lax.dot_general, jax.lax.dot_general)
    for actual, wanted in zip(grads, expected, strict=True):
        assert_close(actual, wanted, 1e-4)
    assert 0 < ours.flops.total() <= plain.flops.total()
    # To save memory, the backward pass gathers the input again, and with FSDP the weights.
    again = sum(each.bytes * each.repeats for each in ours.transfers if each.backend and each.phase == "forward")
    assert ours.link_bytes <= plain.link_bytes + again
    overlaps = any(each.backend == "pipeline" for each in ours.transfers)
    assert overlaps or not case.is_understood
    if not overlaps and replace(case, sizes=(case.sizes[0], 1, case.sizes[2])).is_understood and case.batch > 1:
        assert any(repr(EXTRA) in str(each.message) for each in said)


def gather(x, kernel):
    return te.dense(x, kernel, None, LAST, collective_op_set=AG)


def test_a_named_backend_never_falls_back_and_says_what_it_wastes():
    with te.use_backend("ring"), pytest.warns(UserWarning, match="slow.*axis 'extra'.*dp_resource"):
        _, timeline = Case(splits="batch").step(*HOOKS)
    assert {each.backend for each in timeline.transfers} >= {"ring"}


@pytest.mark.usefixtures("ring")
def test_input_axes_tell_a_hook_of_an_extra_axis():
    tokens = {AG: ("rows", TP, None), RS: ("rows", None, TP)}
    hooks = [te.collective_dot_general(each.forward, input_axes=names) for each, names in tokens.items()]
    with nn.logical_axis_rules([("rows", (DP, EXTRA))]), warnings.catch_warnings():
        warnings.simplefilter("error")
        _, timeline = Case(splits="batch").step(*hooks)
    assert {each.kind for each in timeline.transfers} == {"collective-permute", "all-reduce"}


def test_a_shard_map_over_tpsp_keeps_its_collective_whatever_else_the_mesh_has():
    x, kernel = normal(0, (4, 16, HIDDEN)), normal(1, (HIDDEN, FFN))
    specs = {"in_specs": (jax.P(None, TP), jax.P(None, TP)), "out_specs": jax.P(None, None, TP)}
    with jax.set_mesh(Case().mesh), pytest.warns(UserWarning, match="'extra'.*inside a shard_map"):
        y = jax.jit(jax.shard_map(gather, **specs, axis_names={TP}))(x, kernel)
    assert_close(y, x @ kernel, 1e-5)


@pytest.mark.parametrize("how", ["auto", "spmd_axis_name", "explicit"])
def test_a_vmap_over_the_batch_leaves_the_batch_where_it_is(how):
    mesh = mesh_of(2, 4, explicit=how == "explicit")
    x, kernel = normal(0, (4, 16, HIDDEN), "bfloat16"), normal(1, (HIDDEN, FFN), "bfloat16", 0.1)
    placed = place(x, mesh, [DP, TP]), place(kernel, mesh, [None, TP])

    def grads(layer):
        batched = jax.vmap(layer, (0, None), spmd_axis_name=DP if how == "spmd_axis_name" else None)
        return jax.grad(lambda *args: jnp.sin(batched(*args)).sum(), (0, 1))

    with jax.set_mesh(mesh), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        step = jax.jit(grads(gather))
        transfers, actual = te.explain(step, *placed).collectives, step(*placed)
        expected = grads(jnp.matmul)(x.astype("float32"), kernel.astype("float32"))
    jax.tree.map(partial(assert_close, limit=2e-2), actual, expected)
    assert {each.kind for each in transfers if DP in each.axes} == {"all-reduce"}
    assert any(each.backend for each in transfers) == (how == "spmd_axis_name")
    assert any("spmd_axis_name" in str(each.message) for each in said) == (how != "spmd_axis_name")


def test_fp8_under_a_vmap_with_an_axis_name_is_left_to_xla():
    x, kernel = normal(0, (2, 4, 16, HIDDEN)), normal(1, (HIDDEN, FFN))
    layer = jax.vmap(lambda x: HOOKS[0](x, kernel, (((2,), (0,)), ((), ()))), spmd_axis_name=EXTRA)
    with te.autocast(True, te.recipe.Float8CurrentScaling()):
        expected = jnp.stack([HOOKS[0](each, kernel, (((2,), (0,)), ((), ()))) for each in x])
        with jax.set_mesh(Case().mesh):
            with pytest.warns(UserWarning, match="no FP8.*shard_map"):
                assert_close(jax.jit(layer)(x), expected, 1e-5)
            with te.use_backend("ring"), pytest.raises(NotImplementedError, match="no FP8"):
                layer(x)
