"""Hundreds of tiny linear layers, where nothing but the cost of each layer's collectives and compilation shows."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from te_cgemm._src.core.workload.shapes import Shapes
from te_cgemm.flax import DenseGeneral


class _Layer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        options: dict[str, Any] = {"kernel_axes": ("embed", None), "input_axes": ("batch", None, None)}
        return DenseGeneral(x.shape[-1], nn.initializers.orthogonal(), **options)(x), None


class Deep(nn.Module):
    shapes: Shapes
    collective: bool = True  # It has no TPSP, so this changes nothing.
    dtype: DTypeLike = jnp.bfloat16

    @nn.compact
    def loss(self, batch: dict[str, jax.Array]) -> jax.Array:
        axes: dict[str, Any] = {"variable_axes": {"params": 0}, "metadata_params": {nn.PARTITION_NAME: None}}
        stack = nn.scan(_Layer, split_rngs={"params": True}, length=self.shapes.layers, **axes)
        y, _ = stack(name="layers")(batch["x"].astype(self.dtype), None)
        return jnp.mean(jnp.square(y.astype(jnp.float32) - batch["x"]))

    @nn.nowrap
    def example_batch(self) -> dict[str, jax.Array]:
        shapes = self.shapes
        return {"x": jax.random.normal(jax.random.key(1), (shapes.batch, shapes.sequence, shapes.hidden))}

    @nn.nowrap
    def flops_per_step(self, causal: bool = False) -> int:
        shapes = self.shapes
        return 6 * shapes.batch * shapes.sequence * shapes.layers * shapes.hidden**2
