"""The ways to run a collective with its GEMM. This list imports no JAX, so that the commands start at once."""

import functools
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from te_cgemm._src.backends.base import Backend

AUTO = "auto"
PLAIN = "xla"  # It hides nothing, and is what the others must beat.
PORTABLE = "pipeline"  # It runs on any device, and is what `auto` takes on a CPU.
RING = "ring"
LEFT_TO_XLA = "left to XLA"  # How the reason begins for a call that gets no backend at all.
LISTED = {
    PORTABLE: f"{__name__}.pipeline.backend:Pipeline",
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


def every() -> "list[type[Backend]]":
    return [named(name) for name in LISTED]
