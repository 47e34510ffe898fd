"""`tune`: measure a user's own step, and keep what is fastest."""

import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from te_cgemm._src.core.registry import backend_names
from te_cgemm._src.tools.tune import arguments
from te_cgemm._src.tools.tune.report import report_of
from te_cgemm._src.tools.tune.result import TuneResult
from te_cgemm._src.tools.tune.search import Search, Settings
from te_cgemm._src.tools.tune.timing import FEWEST_ROUNDS


def tune(
    step: Callable[..., Any],
    *args: Any,
    baseline: Callable[..., Any] | None = None,
    time_budget: float = 1800,
    memory_budget: int | None = None,
    backends: Sequence[str] | None = None,
    option_sets: Mapping[str, Mapping[str, Any]] | None = None,
    rounds: int = 15,
    progress: bool = True,
) -> TuneResult:
    """Time `step(*args)` on these devices with each way to run its collective layers, and return the fastest.

    Each distinct layer is checked and timed alone on every backend, and then the whole step decides. If nothing beats
    the baseline beyond the noise, the answer is to turn the layers off. Call this on every rank, under the mesh and the
    other blocks that the step needs. It compiles the whole step at most nine times.

    Args:
        step: A function, or one from `jax.jit` or `nnx.jit` to keep its shardings, donations and compiler options.
        args: Its real arguments. They stay as they were, because each call gets a copy of those that it would donate.
        baseline: Your own step without this library, which takes the same arguments. By default it is `step` under
            `use_backend("off")`.
        time_budget: The seconds after which no further candidate is begun.
        memory_budget: The most MiB that the step may need on one device, with its arguments.
        backends: The backends to time on each layer, beside `auto`'s choice. By default all that can run.
        option_sets: The sets of XLA's options to try, each under a name. By default, those that we know to help on
            GPUs. Each set beyond the third adds a compilation.
        rounds: How often the candidates take turns.
        progress: Whether rank 0 says on standard error what it is doing.

    Raises:
        RuntimeError: The whole step cannot run with any choice. A single candidate that fails is only a row in the
            result, and one that is wrong also gives a warning.
    """
    _require_sound(time_budget, memory_budget, backends, option_sets, rounds)
    arguments.require_concrete(args)
    peak_bytes = (memory_budget or math.inf) * 2**20
    return search_with(Settings(time_budget, rounds, backends, option_sets, progress, peak_bytes), step, args, baseline)


def search_with(settings: Settings, step: Any, args: Sequence[Any], baseline: Any = None) -> TuneResult:
    search = Search(step, baseline, args, settings)
    answer = search.run()
    report = report_of(search, answer)
    for failure in report["failures"]:
        warnings.warn(f"tune found a wrong result, and does not use that candidate. {failure}", stacklevel=3)
    return TuneResult(dict(answer.choices or {}), report)


def _require_sound(time_budget: Any, memory_budget: Any, backends: Any, option_sets: Any, rounds: Any) -> None:
    if not (isinstance(time_budget, numbers.Real) and float(time_budget) >= 0):
        raise ValueError(f"time_budget={time_budget!r}: pass a number of seconds.")
    if memory_budget is not None and not (
        isinstance(memory_budget, numbers.Real) and 0 < float(memory_budget) < math.inf
    ):
        raise ValueError(f"memory_budget={memory_budget!r}: pass a number of MiB, or None.")
    if backends is not None and (isinstance(backends, str) or not set(backends) <= set(backend_names())):
        raise ValueError(f"backends={backends!r}: pass a list with some of {', '.join(backend_names())}.")
    sets = {} if option_sets is None else option_sets
    if not (isinstance(sets, Mapping) and all(isinstance(options, Mapping) for options in sets.values())):
        raise TypeError(f"option_sets={option_sets!r}: pass a dict that maps a name to each dict of XLA's options.")
    if not isinstance(rounds, int) or rounds < FEWEST_ROUNDS:
        raise ValueError(f"rounds={rounds!r}: pass {FEWEST_ROUNDS} or more, since fewer cannot tell a gain from noise.")
