"""The NNX layers. Each takes `in_features` and `rngs`, and the options of the Linen layer of its name."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
from flax import nnx

from te_cgemm import _compat, context
from te_cgemm.flax import modules as linen
from te_cgemm.layers import apply, parameters
from te_cgemm.layers.parameters import Parameter
from te_cgemm.ops.prefetch import Gathered
from te_cgemm.quantization.sets import QuantizerSet, make_set
from te_cgemm.sharding import with_sharding_constraint_by_logical_axes


class Fp8Meta(nnx.Variable):
    """Delayed scaling's state. Differentiate with respect to it too: its "gradient" is its next value."""


class _Layer(nnx.Module):
    def __init__(
        self, options: Any, wanted: Sequence[Parameter], rngs: nnx.Rngs, postfixes: Sequence[str] = ("",)
    ) -> None:
        self.options, self.parameter_names = nnx.static(options), tuple(each.name for each in wanted)
        for each in wanted:
            value = each.init(rngs.params(), each.shape, options.dtype)
            if _compat.ambient_mesh() is not None:
                value = with_sharding_constraint_by_logical_axes(value, each.axes)
            # Flax's own eager sharding would refuse the default axis names, which need no rule.
            metadata: dict[str, Any] = {"out_sharding": each.axes, "eager_sharding": False} if each.axes else {}
            setattr(self, each.name, nnx.Param(value, **metadata))

        def keep(name: str, initial: jax.Array) -> jax.Array:
            setattr(self, name, Fp8Meta(initial))
            return initial

        for postfix in postfixes:
            make_set(context.current_recipe(), keep, postfix)

    def _params(self) -> dict[str, jax.Array]:
        return {name: getattr(self, name)[...] for name in self.parameter_names}

    def _quantizers(self, postfix: str = "") -> QuantizerSet:
        def look_up(name: str, _: jax.Array) -> jax.Array:
            if not hasattr(self, name):
                raise ValueError(
                    f"This {type(self).__name__} has no state for DelayedScaling. Build it under that autocast."
                )
            return getattr(self, name)[...]

        return make_set(context.current_recipe(), look_up, postfix)


class DenseGeneral(_Layer):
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


class LayerNormDenseGeneral(_Layer):
    def __init__(self, in_features: int, features: Iterable[int] | int, *, rngs: nnx.Rngs, **options: Any) -> None:
        layer = linen.LayerNormDenseGeneral(parameters.as_tuple(features), parent=None, **options)
        super().__init__(
            layer, parameters.of_norm(layer, in_features) + parameters.of_dense(layer, (in_features,)), rngs
        )

    def __call__(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        return apply.apply_norm_dense(
            self.options, self._params(), inputs, self.options.collective_op, self._quantizers()
        )


class LayerNormMLP(_Layer):
    def __init__(self, in_features: int, intermediate_dim: int = 2048, *, rngs: nnx.Rngs, **options: Any) -> None:
        layer = linen.LayerNormMLP(intermediate_dim, parent=None, **options)
        wanted = parameters.of_norm(layer, in_features) + parameters.of_mlp(layer, in_features)
        super().__init__(layer, wanted, rngs, postfixes=("_0", "_1"))
        if rate := layer.intermediate_dropout_rate:
            stream = layer.intermediate_dropout_rng_name
            self.dropout = nnx.Dropout(
                rate, broadcast_dims=layer.intermediate_hidden_dropout_dims, rng_collection=stream, rngs=rngs
            )

    def overlap_with(self, work: Callable[[jax.Array], Any], x: jax.Array) -> tuple[Any, Callable[..., Any]]:
        """As the Linen layer's."""
        result, gathered = apply.overlap_mlp(self.options, self._params(), work, x)
        return result, partial(self, _gathered=gathered)

    def __call__(
        self, inputs: jax.Array, deterministic: bool | None = None, *, _gathered: Gathered | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        """By default dropout follows `train()` and `eval()`."""
        drops = hasattr(self, "dropout") and not (
            self.dropout.deterministic if deterministic is None else deterministic
        )
        dropout = partial(self.dropout, deterministic=False) if drops else None
        quantizers = [self._quantizers("_0"), self._quantizers("_1")]
        return apply.apply_norm_mlp(
            self.options, self._params(), inputs, self.options.collective_gemm, quantizers, dropout, _gathered
        )
