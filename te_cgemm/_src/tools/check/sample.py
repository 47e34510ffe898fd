"""The oracle's results for a sample of the tokens.

With a cotangent that is zero outside the sample, every gradient depends on the sample alone, so the oracle can give
all of it exactly. Weights pass through one TPSP shard at a time.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from te_cgemm._src.partition.mesh import TPSP_AXIS
from te_cgemm._src.tools.check import oracle
from te_cgemm._src.tools.fields import Field
from te_cgemm._src.tools.layers import Layer
from te_cgemm._src.tools.models.shapes import Shapes
from te_cgemm._src.tools.request import MLP

_MOST_TOKENS_IN_FULL = 2048
_POSITIONS_PER_SHARD = 8


def choose_positions(shapes: Shapes, tpsp: int, seed: int) -> np.ndarray:
    """Positions in the sequence: all of a short one, else both ends and a few more of each shard."""
    everything = np.arange(shapes.sequence)
    if shapes.batch * shapes.sequence <= _MOST_TOKENS_IN_FULL:
        return everything
    random = np.random.default_rng(seed)
    shards = [shard for shard in np.array_split(everything, tpsp) if shard.size]
    return np.unique([[shard[0], shard[-1], *random.choice(shard, _POSITIONS_PER_SHARD - 2)] for shard in shards])


@dataclass(frozen=True)
class Expected:
    positions: np.ndarray
    by_token: Mapping[str, np.ndarray]  # [batch, positions, features]
    by_block: Mapping[tuple[str, int], np.ndarray]  # By name and by where the shard starts in its split dim.

    def pair(self, name: str, shard: jax.Shard) -> tuple[np.ndarray, np.ndarray]:
        data = np.asarray(shard.data)
        if name not in self.by_token:
            return data, self.by_block[name, sum(part.start or 0 for part in shard.index)]
        rows, sequence, features = shard.index
        local = self.positions - (sequence.start or 0)
        inside = (local >= 0) & (local < data.shape[1])
        return data[:, local[inside]], self.by_token[name][rows, :, features][:, inside]


def run_oracle(layer: Layer, positions: np.ndarray) -> Expected:
    grid, tpsp = layer.mesh.devices, layer.mesh.shape[TPSP_AXIS]
    own_blocks = {block for (_, block), device in np.ndenumerate(grid) if device in jax.local_devices()}
    o, sampled = layer.fields, (slice(None), positions)
    x, cotangent, pull_back = o["x"].take(sampled), layer.cotangent.take(sampled), None
    if "gamma" in o:
        x, pull_back = oracle.norm(x, o["gamma"].take(), o["beta"].take(), "layernorm")
    output, d_x, by_block = np.zeros(cotangent.shape), np.zeros(x.shape), {}
    weights = {name: field for name, field in o.items() if name.startswith(("kernel", "bias"))}
    for block in range(tpsp):
        inputs, outputs = (_block(field, block, tpsp)[-1] for field in (o["x"], layer.cotangent))
        # A bias that is not split is added once, with the first block.
        present = {name: field for name, field in weights.items() if TPSP_AXIS in field.spec or block == 0}
        w = {name: field.take(_block(field, block, tpsp)) for name, field in present.items()}
        if layer.kind == MLP:
            biases = [w["bias_1"], w.get("bias_2")]
            part = oracle.mlp(x, [w["kernel_1"], w["kernel_2"]], biases, cotangent, layer.activations)
        else:
            part = oracle.dense(x[..., inputs], w["kernel"], w.get("bias"), cotangent[..., outputs])
        output[..., outputs] += part["output"]
        d_x[..., inputs] += part["d_x"]
        for name, field in present.items():
            if block in own_blocks or TPSP_AXIS not in field.spec:
                by_block[f"d_{name}", sum(each.start or 0 for each in _block(field, block, tpsp))] = part[f"d_{name}"]
    if pull_back:
        grads = pull_back(d_x)
        d_x = grads.pop("d_x")
        by_block |= {(name, 0): grad for name, grad in grads.items()}
    return Expected(positions, {"output": output, "d_x": d_x}, by_block)


def _block(field: Field, block: int, tpsp: int) -> list[slice]:
    return [
        slice(block * length // tpsp, (block + 1) * length // tpsp) if axis == TPSP_AXIS else slice(None)
        for axis, length in zip(field.spec, field.shape, strict=True)
    ]
