"""Each layer's parameters: names, shapes, initializers and logical axes, in the order in which they draw their keys."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import initializers

from te_cgemm._src.core.logical import EXPERT_AXES
from te_cgemm._src.ops.linear.api.norm import canonical_norm_type

Initializer = Callable[..., jax.Array]
Dims = tuple[int, ...]


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Dims
    init: Initializer
    axes: tuple[Any, ...]
    dtype: Any = None  # If it is not the layer's.


def as_tuple(value: Iterable[int] | int) -> Dims:
    return tuple(map(int, value)) if isinstance(value, Iterable) else (int(value),)


def refuse_lacking_options(layer: Any) -> None:
    if (name := getattr(layer, "quantization_checkpoint_name", None)) is not None:
        raise NotImplementedError(
            f"{type(layer).__name__}(quantization_checkpoint_name={name!r}) is not supported. Leave it out."
        )


def of_dense(layer: Any, inputs: Dims) -> list[Parameter]:
    features = as_tuple(layer.features)
    kernel = Parameter("kernel", inputs + features, _kernel_init(layer), layer.kernel_axes)
    bias = [Parameter("bias", features, layer.bias_init, layer.bias_axes)] * layer.use_bias
    return [kernel, *bias, *_of_low_rank(layer, "", inputs, features, kernel.init)]


def of_norm_dense(layer: Any, hidden: int) -> list[Parameter]:
    return of_leading_norm(layer, hidden) + sorted(of_dense(layer, (hidden,)), key=lambda each: each.name == "bias")


def of_leading_norm(layer: Any, hidden: int) -> list[Parameter]:
    return of_norm(layer, hidden, layer.ln_bias_init, layer.ln_bias_axes) if layer.enable_layernorm else []


def of_norm(layer: Any, hidden: int, bias_init: Initializer, bias_axes: tuple[Any, ...]) -> list[Parameter]:
    default = initializers.zeros if layer.zero_centered_gamma else initializers.ones
    scale = Parameter("scale", (hidden,), layer.scale_init or default, layer.scale_axes)
    centers = canonical_norm_type("layernorm_type", layer.layernorm_type) == "layernorm"
    return [scale, *[Parameter("ln_bias", (hidden,), bias_init, bias_axes)] * centers]


def of_mlp(layer: Any, hidden: int) -> list[Parameter]:
    count, ffn, init = len(layer.activations), layer.intermediate_dim, _kernel_init(layer)

    def one_by_one(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
        """So that each activation's kernel gets the fan-in of `hidden`."""
        kernels = []
        for _ in range(count):
            key, own = jax.random.split(key)
            kernels.append(init(own, (hidden, shape[-1]), dtype))
        return jnp.stack(kernels, axis=1, dtype=dtype)

    kernels = [
        Parameter("wi_kernel", (hidden, count, ffn), one_by_one, layer.kernel_axes_1),
        Parameter("wo_kernel", (ffn, hidden), init, layer.kernel_axes_2),
    ]
    biases = [
        Parameter("wi_bias", (count, ffn), layer.bias_init, layer.bias_axes_1),
        Parameter("wo_bias", (hidden,), layer.bias_init, layer.bias_axes_2),
    ]
    adapters = _of_low_rank(layer, "wi_", (hidden,), (count, ffn), one_by_one)
    adapters += _of_low_rank(layer, "wo_", (ffn,), (hidden,), init)
    return of_leading_norm(layer, hidden) + kernels + biases * layer.use_bias + adapters


def of_mixture(layer: Any, hidden: int) -> list[Parameter]:
    experts, ffn, init = layer.num_experts, layer.intermediate_size, _kernel_init(layer)
    kernels = [
        Parameter("gate_kernel", (hidden, experts), init, layer.gate_kernel_axes),
        Parameter("wi", (experts, hidden, 2 * ffn), init, layer.wi_kernel_axes),
        Parameter("wo", (experts, ffn, hidden), init, layer.wo_kernel_axes),
    ]
    biases = [
        Parameter(f"{name}_bias", (experts, width), layer.bias_init, (EXPERT_AXES, axis))
        for name, width, axis in (("wi_0", ffn, "mlp"), ("wi_1", ffn, "mlp"), ("wo", hidden, "embed"))
    ]
    for_routing = Parameter("expert_bias", (experts,), layer.expert_bias_init, (EXPERT_AXES,), jnp.float32)
    return kernels + biases * layer.use_ffn_bias + [for_routing] * layer.use_expert_routing_bias


def _of_low_rank(layer: Any, prefix: str, inputs: Dims, features: Dims, init: Initializer) -> list[Parameter]:
    if not layer.enable_low_rank_adaptation:
        return []
    if (rank := layer.low_rank_adaptation_dim) < 1:
        raise ValueError(f"{type(layer).__name__}(low_rank_adaptation_dim={rank}): pass 1 or more.")
    down, up = (*inputs, *features[:-1], rank), (*features[:-1], rank, features[-1])
    return [
        Parameter(f"{prefix}lora_a_kernel", down, init, (None,) * len(down)),
        Parameter(f"{prefix}lora_b_kernel", up, initializers.zeros, (None,) * len(up)),
    ]


def _kernel_init(layer: Any) -> Initializer:
    return layer.kernel_init or initializers.variance_scaling(1.0, "fan_in", "truncated_normal")
