"""The ways to run a collective with its GEMM. This list imports no JAX, so that the commands start at once."""

import functools
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from te_cgemm.backends.base import Backend

AUTO = "auto"
PLAIN = "xla"  # It hides nothing, and is what the others must beat.
PORTABLE = "ring"  # What `auto` takes on a device that it has no model of.
LISTED = {
    PORTABLE: "te_cgemm.backends.ring:Ring",
    "ring-bulk": "te_cgemm.backends.bulk:Bulk",
    PLAIN: "te_cgemm.backends.xla:Xla",
    "te": "te_cgemm.backends.te.backend:TransformerEngine",
    "fused": "te_cgemm.backends.fused.backend:Fused",
}
_resolve = functools.cache(pkgutil.resolve_name)  # One choice asks hundreds of times, and an eager call makes one.


def named(name: str) -> "type[Backend]":
    return _resolve(LISTED[name])


def every() -> "list[type[Backend]]":
    return [named(name) for name in LISTED]
