"""The Linen layers. Fields keep Transformer Engine's order, and ours come last."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from te_cgemm import _compat, context
from te_cgemm.collectives import CollectiveOp, require_op
from te_cgemm.layers import apply, parameters
from te_cgemm.layers.parameters import Initializer, Parameter
from te_cgemm.ops.activation import Function
from te_cgemm.ops.prefetch import Gathered
from te_cgemm.quantization.sets import NVTE_FP8_COLLECTION_NAME, QuantizerSet, make_set

Names = tuple[str | None, ...]


def _unboxed(boxed: Mapping[str, Any]) -> dict[str, jax.Array]:
    # Flax's own constraint fails on Explicit meshes and on axes that do not divide. The ops apply the same one.
    return {name: box.value if isinstance(box, nn.Partitioned) else nn.unbox(box) for name, box in boxed.items()}


class _Layer(nn.Module):
    def __post_init__(self) -> None:
        parameters.refuse_lacking_options(self)
        super().__post_init__()

    @nn.nowrap
    def _declare(self, wanted: Sequence[Parameter], dtype: Any) -> dict[str, jax.Array]:
        boxed = {
            each.name: self.param(
                each.name, nn.with_logical_partitioning(each.init, each.axes), each.shape, dtype, unbox=False
            )
            for each in wanted
        }
        return _unboxed(boxed)

    @nn.nowrap
    def _quantizers(self, postfix: str = "") -> QuantizerSet:
        def store(name: str, initial: jax.Array) -> jax.Array:
            return self.variable(NVTE_FP8_COLLECTION_NAME, name, lambda: initial).value

        return make_set(context.current_recipe(), store, postfix)

    @nn.nowrap
    def _only_needs_shapes(self) -> bool:
        return self.is_initializing() and _compat.ambient_mesh() is None

    @nn.nowrap
    def _op(self, op: CollectiveOp) -> CollectiveOp:
        return CollectiveOp.NONE if self._only_needs_shapes() else require_op("collective_op", op)


class DenseGeneral(_Layer):
    """A dense layer over the dims `axis`. `dtype` is the parameters'; the result has the input's."""

    features: Iterable[int] | int
    kernel_init: Initializer | None = None
    kernel_axes: Names = ()
    use_bias: bool = True
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Names = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Iterable[int] | int = -1
    dtype: Any = jnp.float32
    input_axes: Names = ()
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None
    collective_op: CollectiveOp = CollectiveOp.NONE

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        contracted = tuple(inputs.shape[dim] for dim in parameters.as_tuple(self.axis))
        params = self._declare(parameters.of_dense(self, contracted), self.dtype)
        return apply.apply_dense(
            self, params, inputs, self.input_axes, self._op(self.collective_op), self._quantizers()
        )


class LayerNormDenseGeneral(_Layer):
    """A norm and a dense layer. Returns the result, and the norm's if `return_layernorm_output`, else None."""

    features: Iterable[int] | int
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Names = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Names = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes: Names = ()
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Names = ()
    return_layernorm_output: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Iterable[int] | int = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Names | None = None
    dot_input_axes: Names | None = None
    depth_scaling: float | None = None
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None
    collective_op: CollectiveOp = CollectiveOp.NONE

    @nn.compact
    def __call__(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        hidden = inputs.shape[-1]
        params = self._declare(parameters.of_norm(self, hidden) + parameters.of_dense(self, (hidden,)), self.dtype)
        return apply.apply_norm_dense(self, params, inputs, self._op(self.collective_op), self._quantizers())


class LayerNormMLP(_Layer):
    """A norm and an MLP. Returns the result, and the norm's if `return_layernorm_output`, else None."""

    intermediate_dim: int = 2048
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Names = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Names = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes_1: Names = ("embed", "act", "mlp")
    kernel_axes_2: Names = ("mlp", "embed")
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes_1: Names = ("act", "mlp")
    bias_axes_2: Names = ("embed",)
    return_layernorm_output: bool = False
    activations: Sequence[str | Function] = ("gelu",)
    activation_params: Mapping[str, float] | None = None
    intermediate_dropout_rng_name: str = "dropout"
    intermediate_dropout_rate: float = 0.0
    intermediate_hidden_dropout_dims: Sequence[int] = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Iterable[int] | int = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Names | None = None
    dot_1_input_axes: Names | None = None
    dot_2_input_axes: Names | None = None
    ffn1_ckpt_name: str = "ffn1"
    ffn2_ckpt_name: str = "ffn2"
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None
    collective_gemm: bool = False

    @nn.nowrap
    def overlap_with(self, work: Callable[[jax.Array], Any], x: jax.Array) -> tuple[Any, Callable[..., Any]]:
        """`work(x)`, and a function to call in this layer's place. `work` is the attention before it, in a scan.

        FSDP gathers the kernels behind `work`. In the backward pass, a kernel's gradient hides the transfers there.
        """
        params = {} if self.is_initializing() else _unboxed(self.variables.get("params", {}))
        result, gathered = apply.overlap_mlp(self, params, work, x)
        return result, partial(self, _gathered=gathered)

    @nn.compact
    def __call__(
        self, inputs: jax.Array, deterministic: bool = False, *, _gathered: Gathered | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        hidden, dropout = inputs.shape[-1], None
        params = self._declare(parameters.of_norm(self, hidden) + parameters.of_mlp(self, hidden), self.dtype)
        if self.intermediate_dropout_rate and not deterministic:
            rate, dims = self.intermediate_dropout_rate, self.intermediate_hidden_dropout_dims
            dropout = partial(
                nn.Dropout(rate, dims, rng_collection=self.intermediate_dropout_rng_name), deterministic=False
            )
        collective = self.collective_gemm and not self._only_needs_shapes()
        return apply.apply_norm_mlp(
            self, params, inputs, collective, [self._quantizers(f"_{i}") for i in (0, 1)], dropout, _gathered
        )
