"""What lies between the two layers of an MLP."""

from dataclasses import dataclass

import jax
from jax.ad_checkpoint import checkpoint_name

from te_cgemm._src.core.layout import dividing
from te_cgemm._src.core.shard_map import Sharded, on_shards
from te_cgemm._src.ops.linear.activation import Activation, Function
from te_cgemm._src.ops.linear.plan import Plan


@dataclass(frozen=True)
class Intermediate:
    activation: Activation
    name: str  # The name of the activation's input, for remat's policies.
    dropout: Function | None = None  # It needs the tokens in order, so it runs only on the whole array.

    @property
    def suits_shards(self) -> bool:
        return not self.dropout and self.activation.is_elementwise

    def on_whole(self, stacked: jax.Array) -> jax.Array:
        inner = self.activation.of_stacked_dim(checkpoint_name(stacked, self.name))
        return self.dropout(inner) if self.dropout else inner

    def between_plain_dots(self, stacked: jax.Array, plan: Plan) -> jax.Array:
        """Apply the activation on shards. Unless both sides keep their layouts, XLA may gather the weights instead."""
        layout = dividing(plan.output_layout(plan.weights[0]), stacked.shape, plan.mesh)

        def activate(shard: jax.Array) -> jax.Array:
            return self.activation(shard.reshape(*shard.shape[:-2], -1))

        mapped = on_shards(plan, activate, (Sharded(layout),), Sharded((*layout[:-2], layout[-1])))
        return mapped(checkpoint_name(stacked, self.name))
