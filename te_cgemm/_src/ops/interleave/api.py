"""The public function `interleave`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from te_cgemm._src.config import contexts
from te_cgemm._src.core.halves import BatchDim
from te_cgemm._src.ops.interleave.arguments import leaves_of
from te_cgemm._src.ops.interleave.call import InterleaveCall
from te_cgemm._src.ops.interleave.flax_changes import ChangedVariables, is_initializing
from te_cgemm._src.ops.interleave.forms import Form
from te_cgemm._src.ops.interleave.rule import Function, in_turns
from te_cgemm._src.ops.interleave.splitting import split_jaxpr

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def interleave(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Return `fn`, run on two halves of the batch in turn, so that each half's transfers lie beside the other's work.

    Its results, its gradients and its changes to Flax's variables are those of `fn` on the whole batch. `fn` is traced
    once, and sees whole arrays. Where halves cannot gain, as with one sequence for each device, it runs as it is.

    Args:
        fn: A function, a method or a module, which calls collective layers, hooks or mixtures. Its first array
            argument begins with the batch and the sequence. Masks, positions and other arrays are cut where they meet
            that one. An NNX module that `fn` changes must be `fn` itself, the owner of the method, or an argument.

    Raises:
        TypeError: `fn` gets no array, or it changes an NNX module in a way that cannot be brought out of it.
    """
    if not callable(fn):
        raise TypeError(f"interleave({fn!r}): pass a function or a module, and call the result on the batch.")

    @functools.wraps(fn, updated=())
    def interleaved(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        arrays = (leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, jax.Array | np.ndarray))
        x: Any = next((array for array in arrays if array.ndim > 1), None)
        if x is None:
            raise TypeError("An interleaved function needs an array of [batch, sequence, ...]. Pass it as an argument.")
        call = InterleaveCall.of(x)
        if is_initializing() or not call.runs_in_halves():
            return fn(*args, **kwargs)
        variables = ChangedVariables(fn, args, kwargs)

        def of_batch(traced: jax.Array) -> Any:
            with contexts.interleaved(True):
                return variables.run({id(x): traced})

        result, changes = _run_in_halves(of_batch, x, call)
        variables.store(changes)
        return result

    return interleaved


def _run_in_halves(function: Callable[[jax.Array], Any], x: Any, call: InterleaveCall) -> Any:
    closed, types = jax.make_jaxpr(function, return_shape=True)(x)

    def whole(*arrays: jax.Array) -> Sequence[jax.Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, arrays[:-1], arrays[-1])

    # What the function closes over, such as its weights, becomes an argument, and so gets a gradient.
    arrays = *closed.consts, x
    run = _split(whole, jax.make_jaxpr(whole)(*arrays), [None] * len(closed.consts) + [call.batch])
    return jax.tree.unflatten(jax.tree.structure(types), run(*arrays))


def _split(whole: Function, jaxpr: Any, batches: Sequence[BatchDim | None]) -> Function:
    if jaxpr.effects:
        _warn("it has side effects, such as a debug print or a write to a reference", "Move those out of it.")
        return whole
    split = split_jaxpr(jaxpr, list(map(Form, batches)), [Form()] * len(jaxpr.out_avals))
    if split.exposed_by:
        cause = f"{split.exposed_by[0]} keeps {len(split.exposed_by)} of them from being split by sequence"
        _warn(cause, "Keep the batch in the first dim, and move any branch or while loop that calls a layer out of it.")
    return in_turns(whole, split.program, batches) if split.takes_turns else whole


def _warn(cause: str, remedy: str) -> None:
    warnings.warn(f"An interleaved function has transfers that nothing hides, because {cause}. {remedy}", stacklevel=5)
