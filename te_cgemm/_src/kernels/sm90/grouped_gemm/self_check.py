"""Each kind of grouped kernel proves itself on this process's GPU before a program gets to use it."""

import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.hardware.specs import HOPPER
from te_cgemm._src.kernels.sm90.grouped_gemm import kernels
from te_cgemm._src.kernels.sm90.grouped_gemm.stages import tile_width
from te_cgemm._src.kernels.sm90.grouped_gemm.tiles import TILE

# Groups that are empty, share a tile and span tiles, and then padding. The depth reuses each stage of the pipeline.
_BOUNDS = np.array([0, 3, 3, 290, 300], np.int32)
_ROWS, _DEPTH = 3 * TILE, 4 * TILE
_TIMEOUT_S = 120


class Variant(NamedTuple):
    """What the kernel's code depends on, apart from its loops' lengths."""

    lhs: Any
    rhs: Any
    result: Any
    contracted: int  # The dim of the weights, or 0 for the outer product.
    width: int

    @staticmethod
    def of(lhs: jax.Array, rhs: jax.Array, result: Any, contracted: int) -> "Variant":
        columns = rhs.shape[3 - contracted if contracted else 1]
        return Variant(lhs.dtype, rhs.dtype, result, contracted, tile_width(columns + -columns % TILE, result))


def hopper_gpu() -> Any:
    """Return one of this process's, or None where programs are only compiled for stand-ins."""
    return next(
        (gpu for gpu in jax.local_devices() if str(getattr(gpu, "compute_capability", "")) == str(HOPPER)), None
    )


@functools.cache
def require_right(variant: Variant, device: Any, interpret: bool = False) -> None:
    try:
        wrong = _outside_any_trace(lambda: _count_wrong_entries(variant, device, interpret))
        problem = f"gave {wrong} wrong entries" if wrong else ""
    except TimeoutError:
        problem = f"did not finish in {_TIMEOUT_S} s"
    except Exception as error:
        problem = f"raised {type(error).__name__}: {error}"
    if problem:
        raise RuntimeError(
            f"The grouped GEMM's kernel failed its self-check on {device.device_kind}: for {variant.lhs} and "
            f"{variant.rhs} it {problem}. Set {Variable.GROUPED_GEMM}=loop to use plain GEMMs, and please report this."
        )


def _count_wrong_entries(variant: Variant, device: Any, interpret: bool) -> int:
    """Operands of -1, 0 and 1 make every sum exact in every dtype, so the results must be equal."""
    random, groups = np.random.default_rng(0), list(itertools.starmap(slice, itertools.pairwise(_BOUNDS)))

    def draw(*shape: int) -> np.ndarray:
        return random.integers(-1, 2, shape).astype(np.float32)

    if variant.contracted:
        lhs, rhs = draw(_ROWS, _DEPTH), draw(len(groups), _DEPTH, variant.width)
        products = [lhs[rows] @ matrix for rows, matrix in zip(groups, rhs, strict=True)]
        expected = np.pad(np.concatenate(products), ((0, _ROWS - _BOUNDS[-1]), (0, 0)))
        rhs = rhs if variant.contracted == 1 else rhs.mT
    else:
        lhs, rhs = draw(_ROWS, TILE), draw(_ROWS, variant.width)
        expected = np.stack([2 * lhs[rows].T @ rhs[rows] for rows in groups])
    lhs[_BOUNDS[-1] :] = np.nan

    def run(lhs: jax.Array, rhs: jax.Array, bounds: jax.Array) -> jax.Array:
        if variant.contracted:
            return kernels.multiply(lhs, rhs, bounds, variant.contracted, variant.result, interpret)
        return kernels.outer([(lhs, rhs, bounds)] * 2, variant.result, interpret)

    with jax.enable_x64(False), jax.disable_jit(False), jax.transfer_guard("allow"):
        operands = jax.device_put((lhs.astype(variant.lhs), rhs.astype(variant.rhs), _BOUNDS), device)
        return int((np.asarray(jax.jit(run)(*operands), np.float32) != expected).sum())


def _outside_any_trace(work: Callable[[], int]) -> int:
    """A new thread has none of the caller's trace or mesh. It is a daemon, because a kernel could hang."""
    outcome: Future[int] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="te_cgemm-self-check", daemon=True).start()
    return outcome.result(_TIMEOUT_S)
