import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import collectives_in, mesh_of
from training import GPT, LLAMA, assert_follows_one_device

import te_cgemm as te
from te_cgemm._src.core.workload.shapes import DEEP, Shapes
from te_cgemm._src.tools.models.deep import Deep
from te_cgemm.models.gpt import Gpt
from te_cgemm.models.training import Trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shapes", [LLAMA, GPT], ids=["llama", "gpt"])
@pytest.mark.sample(1)
def test_twenty_steps_on_eight_devices(shapes):
    assert_follows_one_device(shapes, mesh_of(2, 2, fsdp=2))


@pytest.mark.ranks(4)
def test_twenty_steps_on_four_processes():
    assert_follows_one_device(GPT, te.make_mesh(fsdp=2, tpsp=2))


def test_a_step_with_one_bad_value_changes_nothing():
    mesh = mesh_of(2, 1, fsdp=4)
    trainer = Trainer(Deep(dataclasses.replace(DEEP, layers=3)), mesh)
    with jax.set_mesh(mesh):
        batch = trainer.model.example_batch()
        state, _, counted = trainer.step(trainer.initial_state(), batch)
        before = jax.tree.map(np.array, state)
        after, _, counted_bad = trainer.step(state, {"x": batch["x"].at[-1, 0, 0].set(jnp.inf)})
    assert (bool(counted), bool(counted_bad)) == (True, False)
    jax.tree.map(np.testing.assert_array_equal, after, before)


def compiled(model, mesh):
    trainer = Trainer(model, mesh)
    with jax.set_mesh(mesh):
        batch = jax.jit(model.example_batch, out_shardings=trainer.batch_sharding)()
        return trainer.step.lower(trainer.abstract_state, batch).compile()


@pytest.mark.parametrize("gated", [False, True], ids=["gpt", "llama"])
def test_flops_agree_with_xlas_count(gated):
    # One layer, because XLA counts a loop's body once. It also counts the elementwise work, which we do not.
    model = Gpt(
        Shapes(768, 3072, 8, 512, layers=1, kv_heads=4 if gated else 12, vocabulary=1000, gated=gated),
        False,
        jnp.float32,
    )
    assert 1 <= compiled(model, mesh_of(1, 1, fsdp=1)).cost_analysis()["flops"] / model.flops_per_step() < 1.03


def test_the_blocks_move_activations_only_through_the_ring():
    with te.use_backend("ring"):
        program = compiled(Gpt(GPT), mesh_of(2, 4, fsdp=1))
    assert collectives_in(program, lambda op_name: "/while/body/" in op_name).keys() == {
        "collective-permute",
        "all-reduce",
    }


def test_the_deep_models_program_does_not_grow_and_its_memory_grows_with_the_depth():
    shallow, deep = (compiled(Deep(dataclasses.replace(DEEP, layers=n)), mesh_of(1, 1, fsdp=8)) for n in (40, 400))
    assert len(deep.as_text()) < 1.2 * len(shallow.as_text())
    assert deep.memory_analysis().temp_size_in_bytes <= 10 * shallow.memory_analysis().temp_size_in_bytes
