"""Each variant of the grouped kernels is checked on this process's GPU before a program gets to use it."""

import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.hardware.specs import HOPPER
from te_cgemm._src.kernels.sm90.grouped_gemm import kernels
from te_cgemm._src.kernels.sm90.grouped_gemm.pipeline import tile_width
from te_cgemm._src.kernels.sm90.grouped_gemm.tiles import TILE

_BOUNDS = np.array([0, 3, 3, 290, 300], np.int32)  # Groups that are empty, share a tile and span tiles, then padding.
_ROWS = 3 * TILE
_K = 4 * TILE  # Long enough to reuse each stage of the pipeline.
_TIMEOUT_S = 120


class KernelVariant(NamedTuple):
    """What the kernel's code depends on, apart from its loops' lengths."""

    lhs: np.dtype
    rhs: np.dtype
    result: np.dtype
    contracted: int  # The contracted dim of the weights, or 0 for the outer product.
    tile_n: int

    @staticmethod
    def of(lhs: jax.Array, rhs: jax.Array, result: DTypeLike, contracted: int) -> "KernelVariant":
        n = rhs.shape[3 - contracted if contracted else 1]
        padded_n = n + -n % TILE
        return KernelVariant(lhs.dtype, rhs.dtype, np.dtype(result), contracted, tile_width(padded_n, result))


def hopper_gpu() -> jax.Device | None:
    """Return one of this process's Hopper GPUs, or None where programs are only compiled for stand-ins."""
    for device in jax.local_devices():
        if str(getattr(device, "compute_capability", "")) == str(HOPPER):
            return device
    return None


@functools.cache
def require_correct(variant: KernelVariant, device: jax.Device, interpret: bool = False) -> None:
    """Raise a `RuntimeError` unless the variant gives exact results on a small case."""
    try:
        wrong = _outside_any_trace(lambda: _count_wrong_entries(variant, device, interpret))
        failure = f"gave {wrong} wrong entries" if wrong else ""
    except TimeoutError:
        failure = f"did not finish in {_TIMEOUT_S} s"
    except Exception as error:
        failure = f"raised {type(error).__name__}: {error}"
    if failure:
        raise RuntimeError(
            f"The grouped GEMM's kernel failed its self-check on {device.device_kind}: for {variant.lhs} and "
            f"{variant.rhs} it {failure}. Set {Variable.GROUPED_GEMM}=loop to use plain GEMMs, and please report this."
        )


def _count_wrong_entries(variant: KernelVariant, device: jax.Device, interpret: bool) -> int:
    """Compare the kernel with NumPy. Operands of -1, 0 and 1 make every sum exact in every dtype."""
    random = np.random.default_rng(0)
    groups = [slice(start, end) for start, end in itertools.pairwise(_BOUNDS)]

    def draw(*shape: int) -> np.ndarray:
        return random.integers(-1, 2, shape).astype(np.float32)

    if variant.contracted:
        lhs = draw(_ROWS, _K)
        rhs = draw(len(groups), _K, variant.tile_n)
        products = [lhs[rows] @ matrix for rows, matrix in zip(groups, rhs, strict=True)]
        expected = np.pad(np.concatenate(products), ((0, _ROWS - int(_BOUNDS[-1])), (0, 0)))
        if variant.contracted == 2:
            rhs = rhs.mT
    else:
        lhs = draw(_ROWS, TILE)
        rhs = draw(_ROWS, variant.tile_n)
        expected = np.stack([2 * lhs[rows].T @ rhs[rows] for rows in groups])
    lhs[_BOUNDS[-1] :] = np.nan

    def run(lhs: jax.Array, rhs: jax.Array, bounds: jax.Array) -> jax.Array:
        if variant.contracted:
            return kernels.multiply(lhs, rhs, bounds, variant.contracted, variant.result, interpret)
        return kernels.outer([(lhs, rhs, bounds)] * 2, variant.result, interpret)

    with jax.enable_x64(False), jax.disable_jit(False), jax.transfer_guard("allow"):
        operands = jax.device_put((lhs.astype(variant.lhs), rhs.astype(variant.rhs), _BOUNDS), device)
        actual = np.asarray(jax.jit(run)(*operands), np.float32)
        return int((actual != expected).sum())


def _outside_any_trace(work: Callable[[], int]) -> int:
    """Run `work` in a new thread, free of the caller's trace and mesh. It is a daemon, because a kernel could hang."""
    outcome: Future[int] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="te_cgemm-self-check", daemon=True).start()
    return outcome.result(_TIMEOUT_S)
