"""What we have of `transformer_engine.jax.sharding`."""

from te_cgemm import MeshResource, global_shard_guard
from te_cgemm import sharding as _sharding
from te_cgemm.sharding import *  # noqa: F403

__all__ = ["MeshResource", "global_shard_guard"]
__all__ += _sharding.__all__
