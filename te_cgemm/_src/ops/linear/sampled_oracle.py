"""The oracle on a sample of a workload's tokens. The weights pass through it one TPSP shard at a time."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from te_cgemm._src.core.mesh import TPSP_AXIS
from te_cgemm._src.core.workload.fields import Field
from te_cgemm._src.core.workload.sample import Expected
from te_cgemm._src.ops.linear import oracle


def run_oracle(
    fields: Mapping[str, Field], cotangent: Field, activations: Sequence[str] | None, mesh: Mesh, positions: np.ndarray
) -> Expected:
    """Return the results of an MLP with these activations, or without any those of a dense layer."""
    tpsp = mesh.shape[TPSP_AXIS]
    own_blocks = {block for (_, block), device in np.ndenumerate(mesh.devices) if device in jax.local_devices()}
    x = fields["x"].take((slice(None), positions))
    dy = cotangent.take((slice(None), positions))
    through_norm = None
    if "gamma" in fields:
        x, through_norm = oracle.norm(x, fields["gamma"].take(), fields["beta"].take(), "layernorm")
    output = np.zeros(dy.shape)
    d_x = np.zeros(x.shape)
    by_block = {}
    weights = {name: field for name, field in fields.items() if name.startswith(("kernel", "bias"))}
    for block in range(tpsp):
        inputs = _block(fields["x"], block, tpsp)[-1]
        outputs = _block(cotangent, block, tpsp)[-1]
        # A bias that is not split is added once, with the first block.
        present = {name: field for name, field in weights.items() if TPSP_AXIS in field.spec or block == 0}
        shards = {name: field.take(_block(field, block, tpsp)) for name, field in present.items()}
        if activations:
            kernels = [shards["kernel_1"], shards["kernel_2"]]
            part = oracle.mlp(x, kernels, [shards["bias_1"], shards.get("bias_2")], dy, activations)
        else:
            part = oracle.dense(x[..., inputs], shards["kernel"], shards.get("bias"), dy[..., outputs])
        output[..., outputs] += part["output"]
        d_x[..., inputs] += part["d_x"]
        for name, field in present.items():
            if block in own_blocks or TPSP_AXIS not in field.spec:
                start = sum(index.start or 0 for index in _block(field, block, tpsp))
                by_block[f"d_{name}", start] = part[f"d_{name}"]
    if through_norm:
        grads = through_norm(d_x)
        d_x = grads.pop("d_x")
        by_block |= {(name, 0): grad for name, grad in grads.items()}
    return Expected(positions, {"output": output, "d_x": d_x}, by_block)


def _block(field: Field, block: int, tpsp: int) -> list[slice]:
    return [
        slice(block * length // tpsp, (block + 1) * length // tpsp) if axis == TPSP_AXIS else slice(None)
        for axis, length in zip(field.spec, field.shape, strict=True)
    ]
