"""Making quantizer sets from Transformer Engine's arguments."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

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

_FORMATS = {("float8_e4m3fn", "float8_e4m3fn"): Format.E4M3, ("float8_e4m3fn", "float8_e5m2"): Format.HYBRID}


@public_in("te_cgemm")
class ScalingMode(enum.Enum):
    """Transformer Engine's other way to name a recipe with its default options. `NO_SCALING` leaves FP8 off."""

    NO_SCALING = None
    DELAYED_TENSOR_SCALING = DelayedScaling()
    CURRENT_TENSOR_SCALING = Float8CurrentScaling()
    MXFP8_1D_SCALING = MXFP8BlockScaling()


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
    """Makes the `quantizer_set` that turns FP8 on in a function such as :func:`dense`."""

    @staticmethod
    def create_set(
        n_quantizer_sets: int = 1,
        scaling_mode: Any = None,
        fwd_dtype: Any = None,
        bwd_dtype: Any = None,
        is_2x2x: bool | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        *,
        fp8_recipe: Any = None,
        quantize_meta_set: Any = None,
    ) -> Any:
        """A pytree with the quantizers `.x`, `.kernel` and `.dgrad`. Its gradient is delayed scaling's next state.

        Args:
            n_quantizer_sets: More than 1 gives a tuple of sets.
            scaling_mode, fp8_recipe: A :class:`ScalingMode` or a recipe, ours or TE's. The default is the recipe of
                the enclosing :func:`autocast`. With none, the set leaves FP8 off.
            fwd_dtype, bwd_dtype: In place of the recipe's format. The first is `float8_e4m3fn`, and the second is that
                or `float8_e5m2`.
            is_2x2x: It changes no result, and is ignored. XLA makes a transposed copy where a GEMM needs one.
            n_groups: For :func:`grouped_dense` and :func:`moe`, which find their groups themselves. With any recipe
                but `Float8CurrentScaling` it raises `NotImplementedError`.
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
        recipe = _in_formats(_recipe_of(scaling_mode, fp8_recipe), fwd_dtype, bwd_dtype)
        if n_groups is not None and not isinstance(recipe, Float8CurrentScaling | None):
            raise NotImplementedError(
                f"create_set(n_groups={n_groups!r}) needs Float8CurrentScaling. Pass that recipe."
            )

        def make() -> QuantizerSet:
            made = make_set(recipe, lambda name, initial: initial)
            if not made or quantize_meta_set is None:
                return made
            return QuantizerSet(*map(_with_meta, made.all(), [quantize_meta_set] * 3, ("x", "kernel", "grad")))

        return make() if n_quantizer_sets == 1 else tuple(make() for _ in range(n_quantizer_sets))


def is_fp8_available(scaling_mode: Any = ScalingMode.CURRENT_TENSOR_SCALING, gpu_id: Any = None) -> tuple[bool, str]:
    """Whether the current mesh's devices can run this kind of FP8, and if not, why. A CPU can, by emulation.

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
    if (name := getattr(scaling_mode, "name", None)) not in ScalingMode.__members__:
        modes = ", ".join(ScalingMode.__members__)
        raise NotImplementedError(
            f"scaling_mode={name or scaling_mode!r} is not supported. Pass a ScalingMode of {modes}."
        )
    return ScalingMode[str(name)].value


def _in_formats(recipe: Recipe | None, forward: Any, backward: Any) -> Recipe | None:
    if recipe is None:
        return None
    usual = next(names for names, each in _FORMATS.items() if each is recipe.fp8_format)
    names = jnp.dtype(forward or usual[0]).name, jnp.dtype(backward or usual[1]).name
    if names not in _FORMATS:
        raise ValueError(f"fwd_dtype and bwd_dtype are {names}. Pass {' or '.join(map(str, _FORMATS))}.")
    return dataclasses.replace(recipe, fp8_format=_FORMATS[names])


def _with_meta(quantizer: Quantizer, metas: Any, role: str) -> Quantizer:
    given, recipe = dict(getattr(metas, role).get_kwargs_dictionary()), quantizer.recipe
    known = ("scale", "amax_history", "margin", "amax_compute_algo") * isinstance(recipe, DelayedScaling)
    if unknown := given.keys() - known:
        raise ValueError(
            f"quantize_meta_set.{role} has {min(unknown)}, which {type(recipe).__name__} lacks. Omit it, or pass "
            "fp8_recipe=te_cgemm.recipe.DelayedScaling()."
        )
    if not isinstance(recipe, DelayedScaling):
        return quantizer
    has_only_a_scale = "scale" in given and "amax_history" not in given
    scale, history = (jnp.asarray(given.pop(name, getattr(quantizer, name)), jnp.float32) for name in known[:2])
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
