"""Tensor-parallel JAX layers that hide their all-gathers and reduce-scatters behind the GEMMs."""

import lazy_loader as _lazy

from te_cgemm._src.compat import pickles as _pickles

__version__ = "0.2.0"

# The names are listed in __init__.pyi. They load on first use, so that starting ranks and `--help` import no JAX.
__getattr__, __dir__, _names = _lazy.attach_stub(__name__, __file__)
__all__ = [
    name for name in _names if name not in ("checkpoint_policies", "errors", "flax", "nnx", "recipe", "sharding")
]

_pickles.serve_old_paths()
