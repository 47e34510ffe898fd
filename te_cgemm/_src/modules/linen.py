"""The Linen layers. Fields keep Transformer Engine's order, and ours come last."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.compat.pickles import public_in
from te_cgemm._src.core.collective_op import CollectiveOp, require_op
from te_cgemm._src.fp8.recipes import Recipe, current_recipe, stored_recipe
from te_cgemm._src.fp8.sets import NVTE_FP8_COLLECTION_NAME, QuantizerSet, make_set
from te_cgemm._src.modules import apply, parameters
from te_cgemm._src.modules.parameters import AxisNames, Initializer, Parameter
from te_cgemm._src.ops.linear.activation import Function
from te_cgemm._src.ops.linear.weights import Gathered


def _unboxed(boxed: Mapping[str, Any]) -> dict[str, jax.Array]:
    # Flax's own constraint fails on Explicit meshes and on axes that do not divide. The ops apply the same one.
    return {name: box.value if isinstance(box, nn.Partitioned) else nn.unbox(box) for name, box in boxed.items()}


def quantizers_of(module: nn.Module, collection: str, recipe: Recipe | None, postfix: str = "") -> QuantizerSet:
    """Return a set whose state is in the module's variables. Without a `recipe` it follows the enclosing `autocast`."""

    def store(name: str, initial: jax.Array) -> jax.Array:
        return module.variable(collection, name, lambda: initial).value

    used = recipe or current_recipe()
    stored = recipe or stored_recipe()
    if stored != used and module.is_initializing() and module.is_mutable_collection(collection):
        make_set(stored, store, postfix)  # This only creates the variables.
    return make_set(used, store, postfix)


class Layer(nn.Module):
    def __post_init__(self) -> None:
        parameters.refuse_unsupported_options(self)
        super().__post_init__()

    @nn.nowrap
    def _declare(self, wanted: Sequence[Parameter], dtype: DTypeLike) -> dict[str, jax.Array]:
        boxed = {}
        for parameter in wanted:
            init = nn.with_logical_partitioning(parameter.init, parameter.axes)
            boxed[parameter.name] = self.param(
                parameter.name, init, parameter.shape, parameter.dtype or dtype, unbox=False
            )
        return _unboxed(boxed)

    @nn.nowrap
    def _quantizers(self, postfix: str = "") -> QuantizerSet:
        return quantizers_of(self, NVTE_FP8_COLLECTION_NAME, None, postfix)

    @nn.nowrap
    def _only_needs_shapes(self) -> bool:
        """Return whether this is `init` without a mesh, which then runs the layer without its collectives."""
        return self.is_initializing() and ambient_mesh() is None

    @nn.nowrap
    def _op(self, op: CollectiveOp) -> CollectiveOp:
        return CollectiveOp.NONE if self._only_needs_shapes() else require_op("collective_op", op)


@public_in("te_cgemm.flax")
class LayerNorm(Layer):
    """A LayerNorm or RMSNorm over the last dim, in float32, with the parameters "scale" and "ln_bias".

    Args:
        epsilon, layernorm_type, zero_centered_gamma: As for :func:`te_cgemm.layernorm_dense`.
        scale_init, scale_axes, bias_init, bias_axes: Initializers and logical axes of the parameters.
        dtype: The dtype of the parameters. The result has the input's.
    """

    epsilon: float = 1e-6
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: AxisNames = ("embed",)
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: AxisNames = ("embed",)
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        wanted = parameters.of_norm(self, x.shape[-1], self.bias_init, self.bias_axes)
        return apply.apply_norm(self, self._declare(wanted, self.dtype), x)


@public_in("te_cgemm.flax")
class DenseGeneral(Layer):
    """:func:`te_cgemm.dense`, with its layouts and errors, on the parameters "kernel" and "bias".

    Args:
        features: The last dims of the result.
        axis: The dims of the input to contract, which must be its last.
        use_bias: Whether there is a bias.
        kernel_init, bias_init: Initializers. The kernel's default is a truncated normal, scaled by its fan-in.
        kernel_axes, bias_axes, input_axes: A logical axis name, or None, for each dim of that array.
        dtype: The dtype of the parameters. The result has the input's.
        transpose_batch_sequence: Whether the input is [sequence, batch, hidden].
        collective_op: The collective to hide behind the GEMM.
        enable_low_rank_adaptation, low_rank_adaptation_dim, low_rank_adaptation_alpha: Whether to add the input's
            product with "lora_a_kernel" and "lora_b_kernel", their inner size, and an alpha that scales the product
            by alpha / that size. The product is never in FP8.
        quantization_checkpoint_name: Not supported. Any value but None raises `NotImplementedError`.
    """

    features: Iterable[int] | int
    kernel_init: Initializer | None = None
    kernel_axes: AxisNames = ()
    use_bias: bool = True
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: AxisNames = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Iterable[int] | int = -1
    dtype: DTypeLike = jnp.float32
    input_axes: AxisNames = ()
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None
    collective_op: CollectiveOp = CollectiveOp.NONE

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        contracted = tuple(inputs.shape[dim] for dim in parameters.as_tuple(self.axis))
        params = self._declare(parameters.of_dense(self, contracted), self.dtype)
        op = self._op(self.collective_op)
        return apply.apply_dense(self, params, inputs, self.input_axes, op, self._quantizers())


@public_in("te_cgemm.flax")
class LayerNormDenseGeneral(Layer):
    """A norm, with the parameters "scale" and "ln_bias", followed by a :class:`DenseGeneral`, whose options it has.

    Args:
        enable_layernorm: False leaves the norm out.
        layernorm_type, epsilon, zero_centered_gamma: As for :func:`te_cgemm.layernorm_dense`.
        scale_init, scale_axes, ln_bias_init, ln_bias_axes: Initializers and logical axes of the norm's parameters.
        layernorm_input_axes, dot_input_axes: Logical axis names for the input of the norm and of the GEMM.
        return_layernorm_output: A call returns a pair. Its second entry is the norm's result if this is set, or None.
        depth_scaling: The result is divided by it.
    """

    features: Iterable[int] | int
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: AxisNames = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: AxisNames = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes: AxisNames = ()
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: AxisNames = ()
    return_layernorm_output: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Iterable[int] | int = -1
    dtype: DTypeLike = jnp.float32
    layernorm_input_axes: AxisNames | None = None
    dot_input_axes: AxisNames | None = None
    depth_scaling: float | None = None
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None
    collective_op: CollectiveOp = CollectiveOp.NONE

    @nn.compact
    def __call__(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        hidden = inputs.shape[-1]
        params = self._declare(parameters.of_norm_dense(self, hidden), self.dtype)
        return apply.apply_norm_dense(self, params, inputs, self._op(self.collective_op), self._quantizers())


@public_in("te_cgemm.flax")
class LayerNormMLP(Layer):
    """:func:`te_cgemm.layernorm_mlp`, with its shapes, layouts and errors.

    The parameters are the norm's, "wi_kernel", "wo_kernel", "wi_bias" and "wo_bias". Those of low-rank adaptation
    have the same two prefixes. The pair that a call returns, and the options that are not listed here, are those
    of :class:`LayerNormDenseGeneral`.

    Args:
        intermediate_dim: The inner features, ffn.
        activations, activation_params, ffn1_ckpt_name, ffn2_ckpt_name: As for :func:`te_cgemm.layernorm_mlp`.
        kernel_axes_1, kernel_axes_2, bias_axes_1, bias_axes_2, dot_1_input_axes, dot_2_input_axes: Logical axis names.
        intermediate_dropout_rate, intermediate_hidden_dropout_dims, intermediate_dropout_rng_name: The rate, shared
            dims and random stream of a dropout after the activation. A call with `deterministic=True` skips it.
        collective_gemm: Whether to hide an all-gather behind the first GEMM and a reduce-scatter behind the second.
    """

    intermediate_dim: int = 2048
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: AxisNames = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: AxisNames = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes_1: AxisNames = ("embed", "act", "mlp")
    kernel_axes_2: AxisNames = ("mlp", "embed")
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes_1: AxisNames = ("act", "mlp")
    bias_axes_2: AxisNames = ("embed",)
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
    dtype: DTypeLike = jnp.float32
    layernorm_input_axes: AxisNames | None = None
    dot_1_input_axes: AxisNames | None = None
    dot_2_input_axes: AxisNames | None = None
    ffn1_ckpt_name: str = "ffn1"
    ffn2_ckpt_name: str = "ffn2"
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None
    collective_gemm: bool = False

    @nn.nowrap
    def overlap_with(self, work: Callable[[jax.Array], Any], x: jax.Array) -> tuple[Any, Callable[..., Any]]:
        """Run `work(x)` so that it and this layer hide each other's transfers. Values and gradients stay as they are.

        Args:
            work: What comes before this layer in a block. Usually it is attention, with both of its projections.
            x: The input of `work`. If this layer's input has another dtype, calling the layer is a `TypeError`.

        Returns:
            The result of `work`, and a function to call in this layer's place.
        """
        params = {} if self.is_initializing() else _unboxed(self.variables.get("params", {}))
        return apply.overlap_mlp(self, params, work, x, self)

    @nn.compact
    def __call__(
        self, inputs: jax.Array, deterministic: bool = False, *, _gathered: Gathered | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        params = self._declare(parameters.of_mlp(self, inputs.shape[-1]), self.dtype)
        dropout = None
        if self.intermediate_dropout_rate and not deterministic:
            dropout_layer = nn.Dropout(
                self.intermediate_dropout_rate,
                self.intermediate_hidden_dropout_dims,
                rng_collection=self.intermediate_dropout_rng_name,
            )
            dropout = partial(dropout_layer, deterministic=False)
        collective = self.collective_gemm and not self._only_needs_shapes()
        quantizers = [self._quantizers("_0"), self._quantizers("_1")]
        return apply.apply_norm_mlp(self, params, inputs, collective, quantizers, dropout, _gathered or {})
