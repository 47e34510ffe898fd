"""Two MLPs of Qwen3-32B's sizes with our hooks, beside the same model with no hooks, compiled for H100s."""

import jax
import jax.numpy as jnp
import numpy as np

import te_cgemm as te

HOOKS = [te.collective_einsum(op) for op in (te.CollectiveOp.ALL_GATHER, te.CollectiveOp.REDUCE_SCATTER)]
HIDDEN, FFN = 5120, 25600


def beside_unhooked(cp, tokens, residual, stored=None, backward=False):
    """`residual` is the layout between the layers, and `stored` the axis that splits the weights' hidden dim."""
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
