"""Hooks add no work to a model that has none, in long contexts and in sampling too. Times are modelled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_cgemm as te

pytestmark = pytest.mark.h100
HOOKS = [te.collective_einsum(op) for op in (te.CollectiveOp.ALL_GATHER, te.CollectiveOp.REDUCE_SCATTER)]
HIDDEN, FFN = 5120, 25600
REMARK = "Nothing splits the residual by sequence"


def explained(cp, tokens, residual, stored=None, backward=False):
    """Explain two hooked MLPs beside the same with no hooks. `stored` is the axis that splits the weights' hidden dim."""
    mesh = jax.sharding.Mesh(np.array(te.h100_devices(8 * cp)).reshape(cp, 8), ("cp", "tp"))
    shapes = (*tokens, HIDDEN), (HIDDEN, FFN), (FFN, HIDDEN)
    shardings = tuple(jax.NamedSharding(mesh, jax.P(*spec)) for spec in (residual, (stored, "tp"), ("tp", stored)))
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=s) for shape, s in zip(shapes, shardings, strict=True)]

    def step_of(first, second):
        def model(x, up, down):
            for _ in range(2):
                inner = jax.nn.gelu(first("bsh,hf->bsf", x, up))
                inner = jax.lax.with_sharding_constraint(inner, jax.P(None, "cp", "tp"))
                x = jax.lax.with_sharding_constraint(x + second("bsf,fh->bsh", inner, down), shardings[0])
            return x

        def grads(*args):
            y, pull_back = jax.vjp(model, *args)
            return pull_back(y)

        return jax.jit(grads, out_shardings=shardings) if backward else jax.jit(model)

    options = {"baseline": step_of(jnp.einsum, jnp.einsum), "compiler_options": te.compiler_options()}
    with jax.set_mesh(mesh), te.global_shard_guard(te.MeshResource(cp_resource="cp", tpsp_resource="tp")):
        return te.explain(step_of(*HOOKS), *args, tune_plain=False, **options)


@pytest.mark.parametrize("stored", [None, "cp"])
def test_under_context_parallelism_a_device_does_only_its_share(stored):
    report = explained(4, (1, 131072), (None, ("cp", "tp")), stored, backward=True)
    assert report.flops == 2 * 2 * 6 * 131072 * HIDDEN * FFN // 32 <= report.plain.flops
    assert (report.speedup >= 0.99, REMARK in str(report)) == (True, False)


@pytest.mark.parametrize("tokens", [(64, 1), (256, 8), (16, 256), (1, 8192), (4, 8192)], ids=str)
def test_a_sampler_whose_residual_is_whole_is_no_slower_and_is_told_why_it_gains_little(tokens):
    report = explained(1, tokens, ())
    assert report.flops == report.plain.flops
    assert report.timeline.link_bytes <= report.plain.timeline.link_bytes
    assert (report.speedup >= 0.99, REMARK in str(report), "your baseline" in str(report)) == (True, True, True)


def test_a_residual_that_is_split_gains():
    report = explained(1, (1, 8192), (None, "tp"))
    assert (report.speedup > 1.05, REMARK in str(report)) == (True, False)
