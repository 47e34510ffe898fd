"""The layers and their gradients in float64 NumPy, derived by hand so that they share nothing with JAX's."""

import math
from collections.abc import Callable, Sequence

import numpy as np

Array = np.ndarray
Results = dict[str, Array]
_CLAMP_LIMIT = 7.0
_SWISH_SLOPE = 1.702


def dense(x: Array, kernel: Array, bias: Array | None, cotangent: Array, contracting: int = 1) -> Results:
    x, kernel, cotangent = (np.asarray(array, np.float64) for array in (x, kernel, cotangent))
    matrix = kernel.reshape(math.prod(kernel.shape[:contracting]), -1)
    rows = x.reshape(-1, matrix.shape[0])
    d_rows = cotangent.reshape(-1, matrix.shape[1])
    results = {
        "output": (rows @ matrix).reshape(cotangent.shape),
        "d_x": (d_rows @ matrix.T).reshape(x.shape),
        "d_kernel": (rows.T @ d_rows).reshape(kernel.shape),
    }
    if bias is not None:
        results["output"] += np.asarray(bias, np.float64)
        results["d_bias"] = d_rows.sum(0).reshape(bias.shape)
    return results


def norm(
    x: Array, gamma: Array, beta: Array | None, norm_type: str, zero_centered_gamma: bool = False, epsilon: float = 1e-6
) -> tuple[Array, Callable[[Array], Results]]:
    """Return the normalized input, and the function from its cotangent to the gradients."""
    x = np.asarray(x, np.float64)
    scale = np.asarray(gamma, np.float64)
    if zero_centered_gamma:
        scale = scale + 1
    centered = x - x.mean(-1, keepdims=True) if norm_type == "layernorm" else x
    deviation = np.sqrt((centered**2).mean(-1, keepdims=True) + epsilon)
    unit = centered / deviation

    def pull_back(cotangent: Array) -> Results:
        token_dims = tuple(range(x.ndim - 1))
        d_unit = cotangent * scale
        d_x = (d_unit - unit * (d_unit * unit).mean(-1, keepdims=True)) / deviation
        if norm_type == "layernorm":
            d_x -= d_x.mean(-1, keepdims=True)
        grads = {"d_x": d_x, "d_gamma": (cotangent * unit).sum(token_dims)}
        if beta is not None:
            grads["d_beta"] = cotangent.sum(token_dims)
        return grads

    shift = 0 if beta is None else np.asarray(beta, np.float64)
    return unit * scale + shift, pull_back


def mlp(
    x: Array, kernels: Sequence[Array], biases: Sequence[Array | None], cotangent: Array, activations: Sequence[str]
) -> Results:
    stacked = np.tensordot(np.asarray(x, np.float64), np.asarray(kernels[0], np.float64), 1)
    if biases[0] is not None:
        stacked += np.asarray(biases[0], np.float64)
    values, slopes = zip(*(_activation(name, stacked[..., i, :]) for i, name in enumerate(activations)), strict=True)
    down = dense(np.prod(values, axis=0), kernels[1], biases[1], cotangent)
    d_stacked = [down["d_x"] * math.prod((slope, *values[:i], *values[i + 1 :])) for i, slope in enumerate(slopes)]
    up = dense(x, kernels[0], biases[0], np.stack(d_stacked, axis=-2))
    results = {"output": down["output"], "d_x": up["d_x"]}
    for number, layer in ((1, up), (2, down)):
        results |= {f"{name}_{number}": layer[name] for name in ("d_kernel", "d_bias") if name in layer}
    return results


def _activation(name: str, x: Array) -> tuple[Array, Array]:
    """Return the activation's value and its slope."""
    match name:
        case "linear":
            return x, np.ones_like(x)
        case "relu":
            return np.maximum(x, 0), (x > 0).astype(x.dtype)
        case "squared_relu":
            return np.maximum(x, 0) ** 2, 2 * np.maximum(x, 0)
        case "sigmoid":
            gate = (1 + np.tanh(x / 2)) / 2
            return gate, gate * (1 - gate)
        case "silu":
            return _gated_by(x, x, 1.0)
        case "quick_gelu":
            return _gated_by(x, _SWISH_SLOPE * x, _SWISH_SLOPE)
        case "gelu":
            factor = math.sqrt(8 / math.pi)
            return _gated_by(x, factor * (x + 0.044715 * x**3), factor * (1 + 3 * 0.044715 * x**2))
        case "clamped_silu":
            value, slope = _activation("quick_gelu", np.minimum(x, _CLAMP_LIMIT))
            return value, slope * (x < _CLAMP_LIMIT)
        case "clamped_linear":
            return np.clip(x, -_CLAMP_LIMIT, _CLAMP_LIMIT) + 1, (np.abs(x) < _CLAMP_LIMIT).astype(x.dtype)
    raise ValueError(f"The oracle has no activation {name!r}.")


def _gated_by(x: Array, logit: Array, logit_slope: Array | float) -> tuple[Array, Array]:
    gate, gate_slope = _activation("sigmoid", logit)
    return x * gate, gate + x * gate_slope * logit_slope
