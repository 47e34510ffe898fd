"""AdamW on float32 parameters that are sharded from their creation on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding

from te_cgemm._src.config.xla import compiler_options
from te_cgemm._src.core.mesh import FSDP_AXIS
from te_cgemm._src.tools.models.deep import Deep
from te_cgemm._src.tools.models.gpt import RULES, Gpt

State = dict[str, Any]  # "params" and "optimizer".
Batch = dict[str, jax.Array]


@dataclass(frozen=True)
class Trainer:
    """Call its functions under `jax.set_mesh(mesh)`."""

    model: Gpt | Deep
    mesh: Mesh
    learning_rate: float = 3e-4

    @cached_property
    def abstract_state(self) -> State:
        """Shapes, dtypes and shardings."""
        boxed = jax.eval_shape(self._boxed_state)
        shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(boxed), self.mesh, RULES)
        return jax.tree.map(lambda a, s: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s), _unboxed(boxed), shardings)

    @property
    def batch_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, jax.P(dict(RULES)["batch"]))

    @property
    def abstract_batch(self) -> Batch:
        shapes = jax.eval_shape(self.model.example_batch)
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=self.batch_sharding), shapes)

    def initial_state(self, params: Any = None) -> State:
        """With `params` from the host, or with random ones."""

        def make(params: Any) -> State:
            return _unboxed(self._boxed_state()) if params is None else self._state_of(params)

        if params is not None:
            shardings = self._shardings["params"]
            params = jax.tree.map(
                lambda a, s: jax.make_array_from_callback(a.shape, s, a.__getitem__), params, shardings
            )
        return jax.jit(make, out_shardings=self._shardings, donate_argnums=0)(params)

    @cached_property
    def step(self) -> Any:
        """(state, batch) to (state, loss, whether the step counted). The state is donated."""
        scalar = NamedSharding(self.mesh, jax.P())
        return jax.jit(
            self._step,
            out_shardings=(self._shardings, scalar, scalar),
            donate_argnums=0,
            compiler_options=compiler_options(fsdp=self.mesh.shape[FSDP_AXIS] > 1),
        )

    def _step(self, state: State, batch: Batch) -> tuple[State, jax.Array, jax.Array]:
        with nn.logical_axis_rules(RULES):
            loss, grads = jax.value_and_grad(lambda params: self.model.apply({"params": params}, batch, method="loss"))(
                self._working_copy(state["params"])
            )
        grads = jax.tree.map(lambda grad, param: grad.astype(param.dtype), grads, state["params"])
        updates, optimizer = self._optimizer.update(grads, state["optimizer"], state["params"])
        new = {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}
        # One global value, so every rank skips or none does.
        finite = jnp.stack([jnp.isfinite(each).all() for each in (loss, *jax.tree.leaves(grads))]).all()
        return jax.tree.map(lambda after, before: jnp.where(finite, after, before), new, state), loss, finite

    def _working_copy(self, params: Any) -> Any:
        """The matrices in the dtype of their GEMMs. Cast inside a scan, each would be copied again for the backward
        pass, and its gradient widened before the optimizer reads it."""

        def cast(path: Any, param: jax.Array) -> jax.Array:
            if path[-1].key == "embedding":  # Unfenced, XLA gathers it over FSDP first, at twice the size.
                return jax.lax.optimization_barrier(param.astype(self.model.dtype))
            return param.astype(self.model.dtype) if path[-1].key.endswith("kernel") else param

        return jax.tree.map_with_path(cast, params)

    def _boxed_state(self) -> State:
        model = self.model.clone(collective=False)
        with nn.logical_axis_rules(RULES):
            params = model.init(jax.random.key(0), model.example_batch(), method="loss")["params"]
        return self._state_of(params)

    def _state_of(self, params: Any) -> State:
        return {"params": params, "optimizer": self._optimizer.init(params)}

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return optax.adamw(self.learning_rate)

    @property
    def _shardings(self) -> State:
        return jax.tree.map(lambda each: each.sharding, self.abstract_state)


def _unboxed(tree: Any) -> Any:
    def is_box(node: Any) -> bool:
        return isinstance(node, nn.Partitioned)

    return jax.tree.map(lambda node: node.value if is_box(node) else node, tree, is_leaf=is_box)
