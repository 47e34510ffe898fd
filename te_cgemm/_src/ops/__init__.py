"""The differentiable layers, as functions on global arrays."""
