"""Making quantizer sets from Transformer Engine's arguments."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.compat.pickles import public_in
from te_cgemm._src.fp8.limits import device_problem
from te_cgemm._src.fp8.quantizer import Quantizer
from te_cgemm._src.fp8.recipes import (
    DelayedScaling,
    Float8CurrentScaling,
    Format,
    MXFP8BlockScaling,
    Recipe,
    as_recipe,
    current_recipe,
)
from te_cgemm._src.fp8.sets import QuantizerSet, make_set

# The format that has these dtypes for the forward pass and for gradients.
_FORMATS = {("float8_e4m3fn", "float8_e4m3fn"): Format.E4M3, ("float8_e4m3fn", "float8_e5m2"): Format.HYBRID}
_DELAYED_SCALING_META = ("scale", "amax_history", "margin", "amax_compute_algo")


@public_in("te_cgemm")
class ScalingMode(enum.Enum):
    """Transformer Engine's other way to name a recipe with its default options. `NO_SCALING` leaves FP8 off."""

    NO_SCALING = None
    DELAYED_TENSOR_SCALING = DelayedScaling()
    CURRENT_TENSOR_SCALING = Float8CurrentScaling()
    MXFP8_1D_SCALING = MXFP8BlockScaling()

    def is_tensor_scaling(self) -> bool:
        return self.value is not None and self.value.float8_per_tensor_scaling()

    def is_1d_block_scaling(self) -> bool:
        return self is ScalingMode.MXFP8_1D_SCALING

    # These four are properties, as they are in Transformer Engine.
    is_block_scaling = property(is_1d_block_scaling)
    is_mxfp8_scaling = property(is_1d_block_scaling)
    is_colwise_transposed = property(is_tensor_scaling)
    is_nvfp4_scaling = property(lambda self: False)


@public_in("te_cgemm")
class QuantizeMeta:
    """Delayed scaling's state for one tensor.

    Args:
        kwargs: Any of `scale` [1] and `amax_history` [steps], in float32, and the recipe's `margin` and
            `amax_compute_algo`.
    """

    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = kwargs

    def get_kwargs_dictionary(self) -> dict[str, Any]:
        return self._kwargs


@public_in("te_cgemm")
@dataclass
class QuantizeMetaSet:
    """A :class:`QuantizeMeta` for each of the input `x`, the `kernel` and the output's gradient `grad`."""

    x: QuantizeMeta
    kernel: QuantizeMeta
    grad: QuantizeMeta


class QuantizerFactory:
    """The factory of the `quantizer_set` that turns FP8 on in a function such as :func:`dense`."""

    @staticmethod
    def create_set(
        n_quantizer_sets: int = 1,
        scaling_mode: Any = None,
        fwd_dtype: DTypeLike | None = None,
        bwd_dtype: DTypeLike | None = None,
        is_2x2x: bool | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        *,
        fp8_recipe: Any = None,
        quantize_meta_set: Any = None,
    ) -> Any:
        """Return a pytree of the quantizers `.x`, `.kernel` and `.dgrad`. Its gradient is delayed scaling's next state.

        Args:
            n_quantizer_sets: More than 1 gives a tuple of sets.
            scaling_mode, fp8_recipe: A :class:`ScalingMode` or a recipe, ours or TE's. The default is the recipe of
                the enclosing :func:`autocast`. With none, the set leaves FP8 off.
            fwd_dtype, bwd_dtype: They replace the recipe's format. The first is `float8_e4m3fn`, and the second is that
                or `float8_e5m2`.
            is_2x2x: It changes no result, and is ignored. XLA makes a transposed copy where a GEMM needs one.
            n_groups: It is meant for :func:`grouped_dense` and :func:`moe`, which find their groups themselves. With
                any recipe but `Float8CurrentScaling` it raises `NotImplementedError`.
            checkpoint_name: Not supported. Any value but None raises `NotImplementedError`.
            quantize_meta_set: A :class:`QuantizeMetaSet`, ours or TE's, with the state to start from.

        Raises:
            ValueError: The arguments contradict each other.
        """
        if checkpoint_name is not None:
            raise NotImplementedError(
                f"create_set(checkpoint_name={checkpoint_name!r}) is not supported. Leave it out."
            )
        if n_quantizer_sets < 1:
            raise ValueError(f"n_quantizer_sets={n_quantizer_sets}: pass 1 or more.")
        recipe = _with_dtypes(_recipe_of(scaling_mode, fp8_recipe), fwd_dtype, bwd_dtype)
        if n_groups is not None and not isinstance(recipe, Float8CurrentScaling | None):
            raise NotImplementedError(
                f"create_set(n_groups={n_groups!r}) needs Float8CurrentScaling. Pass that recipe."
            )

        def make() -> QuantizerSet:
            quantizers = make_set(recipe, lambda name, initial: initial)
            if not quantizers or quantize_meta_set is None:
                return quantizers
            x, kernel, dgrad = quantizers.all()
            return QuantizerSet(
                _with_meta(x, quantize_meta_set, "x"),
                _with_meta(kernel, quantize_meta_set, "kernel"),
                _with_meta(dgrad, quantize_meta_set, "grad"),
            )

        return make() if n_quantizer_sets == 1 else tuple(make() for _ in range(n_quantizer_sets))


def is_fp8_available(scaling_mode: Any = ScalingMode.CURRENT_TENSOR_SCALING, gpu_id: Any = None) -> tuple[bool, str]:
    """Return whether the current mesh's devices can run this kind of FP8, and if not, why. A CPU can, by emulation.

    Args:
        scaling_mode: A :class:`ScalingMode`, ours or Transformer Engine's.
        gpu_id: It changes nothing, since the devices of a mesh are all of one kind.
    """
    try:
        recipe = _recipe_of(scaling_mode, None)
    except NotImplementedError as error:
        return False, str(error)
    problem = device_problem(recipe, ambient_mesh()) if recipe else ""
    return not problem, problem


is_scaling_mode_supported = is_fp8_available


def _recipe_of(scaling_mode: Any, recipe: Any) -> Recipe | None:
    if scaling_mode is None:
        return current_recipe() if recipe is None else as_recipe(recipe)
    if recipe is not None:
        raise ValueError("create_set got both scaling_mode and fp8_recipe. Pass one of them.")
    name = getattr(scaling_mode, "name", None)
    if name not in ScalingMode.__members__:
        modes = ", ".join(ScalingMode.__members__)
        raise NotImplementedError(
            f"scaling_mode={name or scaling_mode!r} is not supported. Pass a ScalingMode of {modes}."
        )
    return ScalingMode[str(name)].value


def _with_dtypes(recipe: Recipe | None, fwd_dtype: DTypeLike | None, bwd_dtype: DTypeLike | None) -> Recipe | None:
    """Return the recipe in the format that has these dtypes. One that is None stays as the recipe has it."""
    if recipe is None:
        return None
    usual_fwd, usual_bwd = next(names for names, fp8_format in _FORMATS.items() if fp8_format is recipe.fp8_format)
    names = (jnp.dtype(fwd_dtype or usual_fwd).name, jnp.dtype(bwd_dtype or usual_bwd).name)
    if names not in _FORMATS:
        raise ValueError(f"fwd_dtype and bwd_dtype are {names}. Pass {' or '.join(map(str, _FORMATS))}.")
    return dataclasses.replace(recipe, fp8_format=_FORMATS[names])


def _with_meta(quantizer: Quantizer, meta_set: QuantizeMetaSet, role: str) -> Quantizer:
    """Return the quantizer with the state and the options that `meta_set` gives for this role."""
    given = dict(getattr(meta_set, role).get_kwargs_dictionary())
    recipe = quantizer.recipe
    known = _DELAYED_SCALING_META if isinstance(recipe, DelayedScaling) else ()
    if unknown := given.keys() - known:
        raise ValueError(
            f"quantize_meta_set.{role} has {min(unknown)}, which {type(recipe).__name__} lacks. Omit it, or pass "
            "fp8_recipe=te_cgemm.recipe.DelayedScaling()."
        )
    if not isinstance(recipe, DelayedScaling):
        return quantizer
    has_only_a_scale = "scale" in given and "amax_history" not in given
    scale = jnp.asarray(given.pop("scale", quantizer.scale), jnp.float32)
    history = jnp.asarray(given.pop("amax_history", quantizer.amax_history), jnp.float32)
    if scale.size != 1 or history.ndim != 1:
        raise ValueError(
            f"quantize_meta_set.{role} has a scale of shape {scale.shape} and an amax_history of shape "
            f"{history.shape}. Give [1] and [steps]."
        )
    options = {name: getattr(value, "value", value) for name, value in given.items()}  # TE's algorithm is an enum.
    recipe = dataclasses.replace(recipe, amax_history_len=history.size, **options)
    if has_only_a_scale:  # Without the magnitude that it was fitted to, the scale would give way to a measured one.
        amax = float(jnp.finfo(quantizer.q_dtype).max) / 2**recipe.margin / jax.lax.stop_gradient(scale.reshape(()))
        history = history.at[-1].set(jnp.where(scale.reshape(()) == 1, 0, amax))
    return Quantizer(recipe, quantizer.q_dtype, scale.reshape(1), history)
