"""What FP8 cannot run, refused before any work."""

from collections.abc import Sequence

from te_cgemm._src.compat.variance import tracks_variance
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core.mesh import AnyMesh
from te_cgemm._src.fp8.quantizer import BLOCK
from te_cgemm._src.fp8.recipes import MXFP8BlockScaling, Recipe
from te_cgemm._src.fp8.sets import QuantizerSet
from te_cgemm._src.hardware.known import compute_capability
from te_cgemm._src.hardware.specs import ADA, BLACKWELL


def device_problem(recipe: Recipe, mesh: AnyMesh | None) -> str:
    """Return why the mesh's devices cannot run the recipe, or "" if they can."""
    needed = BLACKWELL if isinstance(recipe, MXFP8BlockScaling) else ADA
    found = compute_capability(mesh)
    if found is None or found >= needed:
        return ""
    remedy = "Use Float8CurrentScaling or DelayedScaling" if found >= ADA else "Turn FP8 off"
    return f"{type(recipe).__name__} needs compute capability {needed}; this GPU has {found}. {remedy}."


def require_device(quantizers: QuantizerSet, mesh: AnyMesh | None) -> None:
    if quantizers.x is None:
        return
    if problem := device_problem(quantizers.x.recipe, mesh):
        raise NotImplementedError(problem)
    if mesh is not None and not tracks_variance(mesh):
        raise NotImplementedError("FP8 scales cannot agree inside shard_map(check_vma=False). Pass check_vma=True.")


def require_blocks(quantizers: QuantizerSet, lengths: Sequence[int], where: str) -> None:
    if quantizers.x is not None and quantizers.x.by_block and any(length % BLOCK for length in lengths):
        raise UsageError(
            f"MXFP8BlockScaling needs the sequence, the contracted dim and the features in multiples of {BLOCK}, "
            f"but {where} they are {tuple(lengths)}. Pad them, or use Float8CurrentScaling."
        )
