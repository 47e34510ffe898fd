"""The loss and its gradients in float64 NumPy, derived by hand so that they share nothing with JAX's."""

import numpy as np

from te_cgemm._src.ops.linear.oracle import Array, Results, dense


def cross_entropy(
    x: Array,
    kernel: Array,
    labels: Array,
    cotangent: Array,
    z_loss: float,
    bias: Array | None = None,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
) -> Results:
    logits = np.asarray(x, np.float64) @ np.asarray(kernel, np.float64)
    if bias is not None:
        logits += np.asarray(bias, np.float64)
    through_cap = np.cosh(logits / softcap) ** -2 if softcap else 1
    if softcap:
        logits = softcap * np.tanh(logits / softcap)
    normalizer = np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    columns = logits.shape[-1]
    target = (1 - label_smoothing) * (np.arange(columns) == labels[..., None]) + label_smoothing / columns
    has_label = labels[..., None] >= 0
    losses = normalizer + z_loss * normalizer**2 - (logits * target).sum(-1, keepdims=True)
    slopes = np.exp(logits - normalizer) * (1 + 2 * z_loss * normalizer) - target
    d_logits = slopes * through_cap * has_label * cotangent[..., None]
    return dense(x, kernel, bias, d_logits) | {"output": (losses * has_label)[..., 0]}
