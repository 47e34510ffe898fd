"""The NNX layers. Each takes `in_features` and `rngs`, and the options of the Linen layer of its name."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import flax
import jax

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.compat.pickles import public_in
from te_cgemm._src.config.contexts import global_shard_guard
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.logical import names_for_nnx, with_sharding_constraint_by_logical_axes
from te_cgemm._src.fp8.recipes import Recipe, as_recipe, current_recipe, stored_recipe
from te_cgemm._src.fp8.sets import QuantizerSet, make_set
from te_cgemm._src.modules import apply, linen, linen_moe, parameters
from te_cgemm._src.modules.parameters import Parameter
from te_cgemm._src.ops.linear.api.hook import CollectiveDotGeneral, collective_dot_general
from te_cgemm._src.ops.linear.weights import Gathered
from te_cgemm._src.ops.moe.block import MoeResults

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(
        f"NNX of Flax {flax.__version__} does not import with JAX {jax.__version__}: {error}. Upgrade Flax, or if it "
        f'is the newest, run pip install "jax<{jax.__version__}". The rest of te_cgemm does not need NNX.'
    ) from error


@public_in("te_cgemm.nnx")
class Fp8Meta(nnx.Variable):
    """Delayed scaling's state. Differentiate with respect to it too, then call :func:`te_cgemm.next_fp8_state`."""


@public_in("te_cgemm.nnx")
class _AxisNames(tuple):
    """Logical axis names that equal the user's, but read as NNX needs them.

    NNX would take a name that has no rule for the name of a mesh axis.
    """

    def __iter__(self) -> Iterator[Any]:
        return iter(names_for_nnx(self[:]))


class _HoldsFp8State(nnx.Module):
    def _add_state(self, recipe: Recipe | None, postfix: str = "") -> None:
        def keep(name: str, initial: jax.Array) -> jax.Array:
            setattr(self, name, Fp8Meta(initial))
            return initial

        make_set(recipe, keep, postfix)

    def _quantizers(self, postfix: str = "", recipe: Recipe | None = None) -> QuantizerSet:
        def look_up(name: str, _: jax.Array) -> jax.Array:
            if not hasattr(self, name):
                raise ValueError(
                    f"This {type(self).__name__} has no state for DelayedScaling. Build it under that autocast."
                )
            return getattr(self, name)[...]

        return make_set(recipe or current_recipe(), look_up, postfix)


class _Layer(_HoldsFp8State):
    def __init__(
        self, options: Any, wanted: Sequence[Parameter], rngs: nnx.Rngs, postfixes: Sequence[str] = ("",)
    ) -> None:
        """Create the parameters, and FP8 state under each of the `postfixes`. `options` is the Linen layer."""
        self.options = nnx.static(options)
        self.parameter_names = tuple(parameter.name for parameter in wanted)
        for parameter in wanted:
            value = parameter.init(rngs.params(), parameter.shape, parameter.dtype or options.dtype)
            if ambient_mesh() is not None:
                value = with_sharding_constraint_by_logical_axes(value, parameter.axes)
            metadata: dict[str, Any] = {}
            if parameter.axes:
                # Flax's own eager sharding would refuse axes that do not divide, and a missing mesh.
                metadata = {"out_sharding": _AxisNames(parameter.axes), "eager_sharding": False}
            setattr(self, parameter.name, nnx.Param(value, **metadata))
        for postfix in postfixes:
            self._add_state(stored_recipe(), postfix)

    def _params(self) -> dict[str, jax.Array]:
        return {name: getattr(self, name)[...] for name in self.parameter_names}


@public_in("te_cgemm.nnx")
class DotGeneral(_HoldsFp8State):
    def __init__(self, recipe: Recipe | None, hook: CollectiveDotGeneral) -> None:
        self.recipe = nnx.static(recipe)
        self.hook = nnx.static(hook)
        self._add_state(recipe or stored_recipe())

    def __call__(self, *operands: Any, **options: Any) -> jax.Array:
        return self.hook.apply_for_a_module(self._quantizers(recipe=self.recipe), *operands, **options)


def make_dot_general_cls(
    recipe: Any, collective_op: CollectiveOp = CollectiveOp.NONE, **options: Any
) -> Callable[[], DotGeneral]:
    """:func:`te_cgemm.flax.make_dot_general_cls` for NNX. Call the result once for each layer's `dot_general=`.

    Delayed scaling's state is in :class:`Fp8Meta` variables.

    Args:
        recipe, collective_op, options: The arguments of the Linen function.
    """
    return partial(DotGeneral, recipe and as_recipe(recipe), collective_dot_general(collective_op, **options))


@public_in("te_cgemm.nnx")
class LayerNorm(_Layer):
    """:class:`te_cgemm.flax.LayerNorm` for NNX, with the arguments of :class:`DenseGeneral` but `features`."""

    def __init__(self, in_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        layer = linen.LayerNorm(parent=None, **options)
        wanted = parameters.of_norm(layer, in_features, layer.bias_init, layer.bias_axes)
        super().__init__(layer, wanted, rngs, postfixes=())

    def __call__(self, x: jax.Array) -> jax.Array:
        return apply.apply_norm(self.options, self._params(), x)


@public_in("te_cgemm.nnx")
class DenseGeneral(_Layer):
    """:class:`te_cgemm.flax.DenseGeneral` for NNX.

    Args:
        in_features, features: The dims that are contracted, and those that take their place.
        rngs: Its stream "params" draws the initial values, which are sharded at once under a mesh.
        options: The options of the Linen layer.
    """

    def __init__(
        self, in_features: Iterable[int] | int, features: Iterable[int] | int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        contracted = parameters.as_tuple(in_features)
        options = {"axis": tuple(range(-len(contracted), 0))} | options
        layer = linen.DenseGeneral(parameters.as_tuple(features), parent=None, **options)
        super().__init__(layer, parameters.of_dense(layer, contracted), rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        layer = self.options
        return apply.apply_dense(
            layer, self._params(), inputs, layer.input_axes, layer.collective_op, self._quantizers()
        )


@public_in("te_cgemm.nnx")
class LayerNormDenseGeneral(_Layer):
    """:class:`te_cgemm.flax.LayerNormDenseGeneral` for NNX, with the arguments of :class:`DenseGeneral`."""

    def __init__(self, in_features: int, features: Iterable[int] | int, *, rngs: nnx.Rngs, **options: Any) -> None:
        layer = linen.LayerNormDenseGeneral(parameters.as_tuple(features), parent=None, **options)
        super().__init__(layer, parameters.of_norm_dense(layer, in_features), rngs)

    def __call__(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        return apply.apply_norm_dense(
            self.options, self._params(), inputs, self.options.collective_op, self._quantizers()
        )


@public_in("te_cgemm.nnx")
class LayerNormMLP(_Layer):
    """:class:`te_cgemm.flax.LayerNormMLP` for NNX, built like :class:`DenseGeneral` with `intermediate_dim`."""

    def __init__(self, in_features: int, intermediate_dim: int = 2048, *, rngs: nnx.Rngs, **options: Any) -> None:
        layer = linen.LayerNormMLP(intermediate_dim, parent=None, **options)
        super().__init__(layer, parameters.of_mlp(layer, in_features), rngs, postfixes=("_0", "_1"))
        if rate := layer.intermediate_dropout_rate:
            stream = layer.intermediate_dropout_rng_name
            self.dropout = nnx.Dropout(
                rate, broadcast_dims=layer.intermediate_hidden_dropout_dims, rng_collection=stream, rngs=rngs
            )

    def overlap_with(self, work: Callable[[jax.Array], Any], x: jax.Array) -> tuple[Any, Callable[..., Any]]:
        """Run `work(x)` so that it and this layer overlap, as :meth:`te_cgemm.flax.LayerNormMLP.overlap_with` does."""
        return apply.overlap_mlp(self.options, self._params(), work, x, self)

    def __call__(
        self, inputs: jax.Array, deterministic: bool | None = None, *, _gathered: Gathered | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Apply the layer. By default dropout follows `train()` and `eval()`."""
        dropout = None
        if hasattr(self, "dropout"):
            if deterministic is None:
                deterministic = self.dropout.deterministic
            if not deterministic:
                dropout = partial(self.dropout, deterministic=False)
        quantizers = [self._quantizers("_0"), self._quantizers("_1")]
        return apply.apply_norm_mlp(
            self.options, self._params(), inputs, self.options.collective_gemm, quantizers, dropout, _gathered or {}
        )


@public_in("te_cgemm.nnx")
class MoEBlock(_Layer):
    """:class:`te_cgemm.flax.MoEBlock` for NNX, with the arguments of :class:`DenseGeneral` but `features`."""

    def __init__(self, in_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        layer = linen_moe.MoEBlock(parent=None, **options)
        with global_shard_guard(layer.mesh_resource):
            super().__init__(layer, parameters.of_moe(layer, in_features), rngs, postfixes=())

    def __call__(self, inputs: jax.Array, mask: jax.Array | None = None) -> MoeResults:
        """Return the results of `moe`. Under `nnx.capture`, it sows "tokens_per_expert" as an `nnx.Intermediate`."""
        results, counts = linen_moe.apply_moe(self.options, self._params(), inputs, mask=mask)
        if hasattr(self, "__captures__"):  # Anywhere else, sowing would add to the state that users store.
            self.sow(nnx.Intermediate, linen_moe.TOKENS_PER_EXPERT, counts)
        return results
