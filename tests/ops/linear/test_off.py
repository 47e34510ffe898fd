"""`use_backend("off")` leaves the program that a user would have had without us."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax_block import GATHER, SCATTER, arguments_of, block, step_of
from layers import AG, DP, LAST, NONE, TP, assert_close, mesh_of, normal, place

import te_cgemm as te
from te_cgemm._src.core.choice import everywhere
from te_cgemm._src.core.decisions import recording_decisions
from te_cgemm._src.core.dispatch import use_winners

DIMS = (((2,), (0,)), ((), ()))


def program(function, *args):
    return re.sub(r"@\w+", "@", jax.jit(function).lower(*args).as_text())


def operands(mesh):
    return place(normal(0, (2, 16, 32)), mesh, [DP, TP]), place(normal(1, (32, 64)), mesh, [None, TP])


@pytest.mark.parametrize("how", ["block", "variable"])
def test_hooked_flax_layers_lower_to_the_unhooked_program(how, monkeypatch):
    args = arguments_of(block(), mesh := mesh_of(2, 2))
    with jax.set_mesh(mesh):
        unhooked = program(step_of(block(None, None)), *args)
        assert program(step_of(block()), *args) != unhooked
        if how == "variable":
            monkeypatch.setenv("TE_CGEMM_BACKEND", "off")
            assert program(step_of(block()), *args) == unhooked
        else:
            with te.use_backend("off"):
                assert program(step_of(block()), *args) == unhooked


def test_an_einsum_with_named_axes_and_a_shared_gather_adds_nothing_even_as_a_winner():
    def step(einsum, together):
        def loss(x, kernel):
            first, second = together(x, *(lambda x, w=w: einsum("bsh,hf->bsf", x, w) for w in (kernel, 2 * kernel)))
            return (first * second).sum()

        return jax.grad(loss, (0, 1))

    ours = step(te.collective_einsum(GATHER.op, input_axes=(DP, TP, None), kernel_axes=(None, TP)), te.share_gather)
    with jax.set_mesh(mesh := mesh_of(2, 2)):
        theirs = program(step(jnp.einsum, lambda x, *layers: [layer(x) for layer in layers]), *operands(mesh))
        with te.use_backend("off"):
            assert program(ours, *operands(mesh)) == theirs
        with recording_decisions() as decisions:
            program(ours, *operands(mesh))
        with use_winners({decisions[0].call.key: everywhere("off", 1)}):
            assert program(ours, *operands(mesh)) == theirs


def test_our_layers_are_those_without_a_collective():
    def mlp(collective):
        layer = te.flax.LayerNormMLP(64, collective_gemm=collective)

        def apply(module, x):
            y, overlapped = module.overlap_with(jnp.tanh, x)
            return overlapped(y)[0]

        return lambda params, x: layer.apply(params, x, method=apply)

    mesh = mesh_of(2, 2)
    x, kernel = operands(mesh)
    params = nn.unbox(te.flax.LayerNormMLP(64).init(jax.random.key(0), jnp.ones((1, 2, 32))))
    with jax.set_mesh(mesh), te.use_backend("off"):
        assert program(mlp(True), params, x) == program(mlp(False), params, x)
        dense = [
            program(lambda x, w, s=s: te.dense(x, w, None, LAST, collective_op_set=s), x, kernel) for s in (AG, NONE)
        ]
        assert dense[0] == dense[1]


def test_it_needs_no_tpsp_axis():
    x, kernel = normal(0, (2, 16, 32)), normal(1, (32, 63))
    with jax.set_mesh(jax.make_mesh((2,), ("other",), (jax.sharding.AxisType.Auto,))), te.use_backend("off"):
        assert_close(te.dense(x, kernel, None, LAST, collective_op_set=AG), x @ kernel, 1e-5)


def test_where_a_bare_dot_would_fail_or_be_wrong_the_result_is_still_right():
    x, up, down = normal(0, (2, 16, 32)), normal(1, (32, 64)), normal(2, (64, 32))

    def mlp(x, up, down):
        return SCATTER(GATHER(x, up, DIMS), down, DIMS)

    specs = jax.P(DP, TP), jax.P(None, TP), jax.P(TP)
    for explicit, step in ((True, mlp), (False, jax.shard_map(mlp, in_specs=specs, out_specs=specs[0]))):
        mesh = mesh_of(2, 2, explicit=explicit)
        placed = [place(array, mesh, spec) for array, spec in zip((x, up, down), specs, strict=True)]
        with jax.set_mesh(mesh), te.use_backend("off"):
            assert_close(jax.jit(step)(*placed), x @ up @ down, 1e-5)


def test_remat_still_saves_what_a_hook_returns():
    def loss(x, kernel):
        return jnp.sin(GATHER(x, kernel, DIMS)).sum()

    step = jax.value_and_grad(jax.checkpoint(loss, policy=te.checkpoint_policies.te_gemms_saveable))
    with jax.set_mesh(mesh := mesh_of(2, 2)), te.use_backend("off"):
        assert program(step, *operands(mesh)).count("dot_general") == 2
