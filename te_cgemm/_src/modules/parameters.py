"""Each layer's parameters: names, shapes, initializers and logical axes, in the order in which they draw their keys."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import initializers
from jax.typing import DTypeLike

from te_cgemm._src.core.logical import EXPERT_AXES
from te_cgemm._src.ops.linear.api.norm import canonical_norm_type

Initializer = Callable[..., jax.Array]
Dims = tuple[int, ...]
AxisNames = tuple[str | None, ...]


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Dims
    init: Initializer
    axes: AxisNames
    dtype: DTypeLike | None = None  # None stands for the layer's.


def as_tuple(value: Iterable[int] | int) -> Dims:
    return tuple(map(int, value)) if isinstance(value, Iterable) else (int(value),)


def refuse_unsupported_options(layer: Any) -> None:
    name = getattr(layer, "quantization_checkpoint_name", None)
    if name is not None:
        raise NotImplementedError(
            f"{type(layer).__name__}(quantization_checkpoint_name={name!r}) is not supported. Leave it out."
        )


def of_dense(layer: Any, inputs: Dims) -> list[Parameter]:
    features = as_tuple(layer.features)
    init = _kernel_init(layer)
    parameters = [Parameter("kernel", inputs + features, init, layer.kernel_axes)]
    if layer.use_bias:
        parameters.append(Parameter("bias", features, layer.bias_init, layer.bias_axes))
    return parameters + _of_low_rank(layer, "", inputs, features, init)


def of_norm_dense(layer: Any, hidden: int) -> list[Parameter]:
    norm = of_leading_norm(layer, hidden)
    # In this layer the bias draws its key last, after the low-rank kernels.
    dense = sorted(of_dense(layer, (hidden,)), key=lambda parameter: parameter.name == "bias")
    return norm + dense


def of_leading_norm(layer: Any, hidden: int) -> list[Parameter]:
    return of_norm(layer, hidden, layer.ln_bias_init, layer.ln_bias_axes) if layer.enable_layernorm else []


def of_norm(layer: Any, hidden: int, bias_init: Initializer, bias_axes: AxisNames) -> list[Parameter]:
    default = initializers.zeros if layer.zero_centered_gamma else initializers.ones
    parameters = [Parameter("scale", (hidden,), layer.scale_init or default, layer.scale_axes)]
    if canonical_norm_type("layernorm_type", layer.layernorm_type) == "layernorm":
        parameters.append(Parameter("ln_bias", (hidden,), bias_init, bias_axes))
    return parameters


def of_mlp(layer: Any, hidden: int) -> list[Parameter]:
    activations = len(layer.activations)
    ffn = layer.intermediate_dim
    init = _kernel_init(layer)

    def init_per_activation(key: jax.Array, shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
        """Draw each activation's kernel by itself, so that it gets the fan-in of `hidden`."""
        kernels = []
        for _ in range(activations):
            key, subkey = jax.random.split(key)
            kernels.append(init(subkey, (hidden, shape[-1]), dtype))
        return jnp.stack(kernels, axis=1, dtype=dtype)

    parameters = [
        Parameter("wi_kernel", (hidden, activations, ffn), init_per_activation, layer.kernel_axes_1),
        Parameter("wo_kernel", (ffn, hidden), init, layer.kernel_axes_2),
    ]
    if layer.use_bias:
        parameters.append(Parameter("wi_bias", (activations, ffn), layer.bias_init, layer.bias_axes_1))
        parameters.append(Parameter("wo_bias", (hidden,), layer.bias_init, layer.bias_axes_2))
    parameters += _of_low_rank(layer, "wi_", (hidden,), (activations, ffn), init_per_activation)
    parameters += _of_low_rank(layer, "wo_", (ffn,), (hidden,), init)
    return of_leading_norm(layer, hidden) + parameters


def of_moe(layer: Any, hidden: int) -> list[Parameter]:
    experts = layer.num_experts
    ffn = layer.intermediate_size
    init = _kernel_init(layer)
    parameters = [
        Parameter("gate_kernel", (hidden, experts), init, layer.gate_kernel_axes),
        Parameter("wi", (experts, hidden, 2 * ffn), init, layer.wi_kernel_axes),
        Parameter("wo", (experts, ffn, hidden), init, layer.wo_kernel_axes),
    ]
    if layer.use_ffn_bias:
        parameters.append(Parameter("wi_0_bias", (experts, ffn), layer.bias_init, (EXPERT_AXES, "mlp")))
        parameters.append(Parameter("wi_1_bias", (experts, ffn), layer.bias_init, (EXPERT_AXES, "mlp")))
        parameters.append(Parameter("wo_bias", (experts, hidden), layer.bias_init, (EXPERT_AXES, "embed")))
    if layer.use_expert_routing_bias:
        parameters.append(Parameter("expert_bias", (experts,), layer.expert_bias_init, (EXPERT_AXES,), jnp.float32))
    return parameters


def _of_low_rank(layer: Any, prefix: str, inputs: Dims, features: Dims, init: Initializer) -> list[Parameter]:
    if not layer.enable_low_rank_adaptation:
        return []
    rank = layer.low_rank_adaptation_dim
    if rank < 1:
        raise ValueError(f"{type(layer).__name__}(low_rank_adaptation_dim={rank}): pass 1 or more.")
    down = (*inputs, *features[:-1], rank)
    up = (*features[:-1], rank, features[-1])
    return [
        Parameter(f"{prefix}lora_a_kernel", down, init, (None,) * len(down)),
        Parameter(f"{prefix}lora_b_kernel", up, initializers.zeros, (None,) * len(up)),
    ]


def _kernel_init(layer: Any) -> Initializer:
    return layer.kernel_init or initializers.variance_scaling(1.0, "fan_in", "truncated_normal")
