"""What we have of `transformer_engine.jax.quantize`."""

from te_cgemm import (
    NVTE_FP8_COLLECTION_NAME,
    QuantizeMeta,
    QuantizeMetaSet,
    QuantizerFactory,
    ScalingMode,
    autocast,
    fp8_autocast,
    is_fp8_available,
    noop_quantizer_set,
    update_collections,
)
from te_cgemm._src.fp8.factory import is_scaling_mode_supported
from te_cgemm._src.fp8.quantizer import Quantizer
from te_cgemm._src.fp8.sets import QuantizerSet

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "QuantizeMeta",
    "QuantizeMetaSet",
    "Quantizer",
    "QuantizerFactory",
    "QuantizerSet",
    "ScalingMode",
    "autocast",
    "fp8_autocast",
    "is_fp8_available",
    "is_scaling_mode_supported",
    "noop_quantizer_set",
    "update_collections",
]
