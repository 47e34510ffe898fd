"""The loss and its gradients in float64 NumPy, derived by hand so that they share nothing with JAX's."""

import numpy as np

from te_cgemm._src.ops.linear.oracle import Array, Results, dense


def cross_entropy(x: Array, kernel: Array, labels: Array, cotangent: Array, z_loss: float) -> Results:
    logits = np.asarray(x, np.float64) @ np.asarray(kernel, np.float64)
    normalizer = np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    is_label = np.arange(logits.shape[-1]) == labels[..., None]
    has_label = labels[..., None] >= 0
    losses = normalizer + z_loss * normalizer**2 - (logits * is_label).sum(-1, keepdims=True)
    slopes = np.exp(logits - normalizer) * (1 + 2 * z_loss * normalizer) - is_label
    d_logits = slopes * has_label * cotangent[..., None]
    return dense(x, kernel, None, d_logits) | {"output": (losses * has_label)[..., 0]}
