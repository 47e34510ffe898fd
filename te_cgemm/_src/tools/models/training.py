"""AdamW on float32 parameters that are sharded from their creation on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding

from te_cgemm._src.config.xla import compiler_options
from te_cgemm._src.core.mesh import FSDP_AXIS
from te_cgemm._src.tools.models.deep import Deep
from te_cgemm._src.tools.models.gpt import RULES, Gpt

State = dict[str, Any]  # "params" and "optimizer".
Params = dict[str, Any]  # Flax's nested dict of arrays.
Batch = dict[str, jax.Array]


@dataclass(frozen=True)
class Trainer:
    """A jitted AdamW step for a model, and the sharded state that it takes.

    The state is a dict of the float32 "params" and the "optimizer" state. Use every member under
    `jax.set_mesh(mesh)`.

    Args:
        model: The model to train, such as a :class:`~te_cgemm.models.gpt.Gpt`.
        mesh: The mesh of `make_mesh(dp=..., fsdp=..., tpsp=...)`.
        learning_rate: AdamW's constant learning rate.
    """

    model: Gpt | Deep
    mesh: Mesh
    learning_rate: float = 3e-4

    @cached_property
    def abstract_state(self) -> State:
        """The state's shapes, dtypes and shardings, to restore a checkpoint into or to lower the step with."""
        boxed = jax.eval_shape(self._boxed_state)
        shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(boxed), self.mesh, RULES)
        return jax.tree.map(_with_sharding, _unboxed(boxed), shardings)

    @property
    def batch_sharding(self) -> NamedSharding:
        """The sharding of a batch's arrays, whose first dim is split over DP and FSDP."""
        return NamedSharding(self.mesh, jax.P(dict(RULES)["batch"]))

    @property
    def abstract_batch(self) -> Batch:
        """The shapes, dtypes and shardings of the model's example batch."""
        shapes = jax.eval_shape(self.model.example_batch)
        return jax.tree.map(lambda shape: _with_sharding(shape, self.batch_sharding), shapes)

    def initial_state(self, params: Params | None = None) -> State:
        """Return the state before the first step, sharded on the mesh.

        Args:
            params: Whole NumPy arrays in the tree of the model's parameters, the same on every process. By default the
                parameters are random.
        """

        def make(params: Params | None) -> State:
            return _unboxed(self._boxed_state()) if params is None else self._state_of(params)

        if params is not None:
            params = jax.tree.map(_from_host, params, self._shardings["params"])
        return jax.jit(make, out_shardings=self._shardings, donate_argnums=0)(params)

    @cached_property
    def step(self) -> jax.stages.Wrapped:
        """The jitted training step, called as `state, loss, counted = trainer.step(state, batch)`.

        The state is donated. If the loss or a gradient is not finite, `counted` is False on every rank, and the new
        state equals the old one.
        """
        scalar = NamedSharding(self.mesh, jax.P())
        return jax.jit(
            self._step,
            out_shardings=(self._shardings, scalar, scalar),
            donate_argnums=0,
            compiler_options=compiler_options(fsdp=self.mesh.shape[FSDP_AXIS] > 1),
        )

    def _step(self, state: State, batch: Batch) -> tuple[State, jax.Array, jax.Array]:
        def loss_of(params: Params) -> Any:
            return self.model.apply({"params": params}, batch, method="loss")

        with nn.logical_axis_rules(RULES):
            loss, grads = jax.value_and_grad(loss_of)(self._working_copy(state["params"]))
        grads = jax.tree.map(lambda grad, param: grad.astype(param.dtype), grads, state["params"])
        updates, optimizer = self._optimizer.update(grads, state["optimizer"], state["params"])
        new = {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}
        # One global value, so every rank skips or none does.
        finite = jnp.stack([jnp.isfinite(array).all() for array in (loss, *jax.tree.leaves(grads))]).all()
        return jax.tree.map(lambda after, before: jnp.where(finite, after, before), new, state), loss, finite

    def _working_copy(self, params: Params) -> Params:
        """Return the parameters with each matrix in the dtype of its GEMMs.

        A matrix that is cast inside a scan would be copied again for the backward pass, and its gradient would be
        upcast before the optimizer reads it.
        """

        def cast(path: jax.tree_util.KeyPath, param: jax.Array) -> jax.Array:
            if path[-1].key == "embedding":  # Unfenced, XLA gathers it over FSDP first, at twice the size.
                return jax.lax.optimization_barrier(param.astype(self.model.dtype))
            return param.astype(self.model.dtype) if path[-1].key.endswith("kernel") else param

        return jax.tree.map_with_path(cast, params)

    def _boxed_state(self) -> State:
        """Return a random state whose arrays are in Flax's boxes, which hold their logical axes."""
        model = self.model.clone(collective=False)
        with nn.logical_axis_rules(RULES):
            params = model.init(jax.random.key(0), model.example_batch(), method="loss")["params"]
        return self._state_of(params)

    def _state_of(self, params: Params) -> State:
        return {"params": params, "optimizer": self._optimizer.init(params)}

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return optax.adamw(self.learning_rate)

    @property
    def _shardings(self) -> State:
        return jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)


def _with_sharding(shape: jax.ShapeDtypeStruct, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding)


def _from_host(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _unboxed(tree: State) -> State:
    def is_box(node: object) -> bool:
        return isinstance(node, nn.Partitioned)

    return jax.tree.map(lambda node: node.value if is_box(node) else node, tree, is_leaf=is_box)
