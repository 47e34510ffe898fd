from dataclasses import dataclass

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core.annotations import Scope
from te_cgemm._src.core.call import Call, Product, Proposal
from te_cgemm._src.core.choice import everywhere
from te_cgemm._src.core.dispatch import dispatch_to_backend
from te_cgemm._src.core.mesh import DP_AXIS, TPSP_AXIS
from te_cgemm._src.core.plan import MeshPlan
from te_cgemm._src.core.shard_map import Sharded, on_shards

from . import OP


@dataclass(frozen=True)
class SoftsumCall(Call):
    op = OP
    plain_obstacle = "It always runs on shards."

    def describe(self):
        return {"products": [{"op": OP.name, "tokens": self.tokens}]}

    def propose(self):
        return Proposal(everywhere("detour", 1), "it likes detours")


def softsum(x, scale):
    """[batch, sequence, hidden] to [batch, hidden]. The backend "detour" gathers what "xla" would sum."""
    mesh = ambient_mesh()
    backend = dispatch_to_backend(SoftsumCall(mesh, x.shape[:2], (Product("all_gather", scale.shape),))).name

    def on_device(x, scale):
        with jax.named_scope(str(Scope(backend, "all_gather", "forward"))):
            own = jnp.tanh(x.astype(jnp.float32) * scale).sum(1)
            if backend == "detour":
                own = jax.lax.all_gather(own, TPSP_AXIS).mean(0)
            return jax.lax.psum(own, TPSP_AXIS).astype(x.dtype)

    inputs = Sharded(((DP_AXIS,), (TPSP_AXIS,), ())), Sharded(((),))
    return on_shards(MeshPlan(mesh), on_device, inputs, Sharded(((DP_AXIS,), ())))(x, scale)
