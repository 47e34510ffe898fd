"""The layers of `te_cgemm.flax`, for NNX."""

import flax
import jax

try:
    import flax.nnx
except ImportError as error:
    raise ImportError(
        f"NNX of Flax {flax.__version__} does not import with JAX {jax.__version__}: {error}. Upgrade Flax, or if it "
        f'is the newest, run pip install "jax<{jax.__version__}". The rest of te_cgemm does not need NNX.'
    ) from error

from te_cgemm.nnx.modules import DenseGeneral, Fp8Meta, LayerNormDenseGeneral, LayerNormMLP

__all__ = ["DenseGeneral", "Fp8Meta", "LayerNormDenseGeneral", "LayerNormMLP"]
