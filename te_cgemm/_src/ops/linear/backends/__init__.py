"""The ways to run a collective with its GEMM. This list imports no JAX, so that the commands start at once."""

import functools
import pkgutil
from typing import TYPE_CHECKING

from te_cgemm._src.core.choice import PIPELINE, PLAIN, BackendConfig, Tuning

if TYPE_CHECKING:
    from te_cgemm._src.ops.linear.backends.base import Backend

RING = "ring"
LISTED = {
    PIPELINE: f"{__name__}.pipeline.backend:Pipeline",
    RING: f"{__name__}.ring.backend:Ring",
    "ring-bulk": f"{__name__}.ring.bulk:Bulk",
    PLAIN: f"{__name__}.xla:Xla",
    "xla-early": f"{__name__}.early:Early",
    "te": f"{__name__}.te.backend:TransformerEngine",
    "fused": f"{__name__}.fused.backend:Fused",
}
_resolve = functools.cache(pkgutil.resolve_name)  # One choice asks hundreds of times, and an eager call makes one.


def named(name: str) -> "type[Backend]":
    return _resolve(LISTED[name])


@functools.lru_cache(4096)
def _tuned(backend: "type[Backend]", tuning: Tuning) -> "Backend":
    return backend.tuned(tuning)


def configured(config: BackendConfig) -> "Backend":
    return _tuned(named(config.name), config.tuning)
