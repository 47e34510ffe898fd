"""The candidates that `bench` times on a workload: each backend at its best settings, and the baselines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from te_cgemm._src.config.xla import CONNECTED, Options
from te_cgemm._src.core.choice import AUTO, FORWARD, Choice, everywhere, with_tuning
from te_cgemm._src.core.decisions import Decision, recording_decisions
from te_cgemm._src.core.workload.base import Arrays, Thunk, Variant, Workload
from te_cgemm._src.hardware.exchange import all_gather
from te_cgemm._src.tools.bench.timing import time_interleaved
from te_cgemm._src.tools.explain.function import memory_of
from te_cgemm._src.tools.workloads import running_on

Row = dict[str, Any]
_TUNING_ROUNDS = 5


@dataclass
class Candidate:
    run: Thunk | None = None  # None if it is not to be timed. Its row then says why.
    row: Row = field(default_factory=dict)
    choice: Choice = ()


Build = Callable[[Choice | None], Candidate]  # None stands for `auto`.


def backend_candidates(workload: Workload, names: Sequence[str], build: Build, must_run: bool) -> dict[str, Candidate]:
    """Return each backend at its best settings. One that refuses the call is left out, unless it `must_run`."""
    candidates = {}
    for name in names:
        try:
            candidates[name] = build(None if name == AUTO else _tuned(workload, name, build))
        except NotImplementedError as refusal:
            if must_run:
                raise
            candidates[name] = Candidate(row={"skipped": f"is left out. {refusal}"})
    return candidates


def compile_step(
    workload: Workload, operands: Arrays, choice: Choice | None, collective: bool = True, options: Options | None = None
) -> Candidate:
    """Compile the workload's step on a choice.

    A saved ring must also win in a step that has no options, so by default its communicator is the whole job.
    """
    with running_on(workload, choice), recording_decisions() as decisions:
        compiled = workload.step(collective).lower(operands).compile({CONNECTED: False} | (options or {}))
    ran = choice_of(workload, decisions) if collective else ()
    return Candidate(partial(compiled, operands), dict(memory_of(compiled)), ran)


def compile_variant(workload: Workload, operands: Arrays, variant: Variant) -> Candidate:
    """Compile a variant and run it once. It is skipped if this XLA or NCCL refuses its options at either point."""
    if variant.obstacle:
        return Candidate(row={"skipped": f"is left out, because {variant.obstacle}"})
    options = dict(variant.options or {})
    candidate = Candidate()

    def compile_it() -> None:
        nonlocal candidate
        candidate = compile_step(workload, operands, variant.choice, bool(variant.choice), options)

    if problem := _failure_on_any_rank(compile_it):
        return Candidate(row={"skipped": f"does not compile: {problem}"})
    if problem := _failure_on_any_rank(lambda: jax.block_until_ready(candidate.run and candidate.run())):
        return Candidate(row={"skipped": f"does not run: {problem}"})
    if options and variant.choice:
        candidate.row["compiler_options"] = options
    return candidate


def choice_of(workload: Workload, decisions: Sequence[Decision]) -> Choice:
    """Return what the workload's own call has run on. It may call other ops."""
    return tuple(decision.configs for decision in decisions if decision.call and decision.call.op is workload.call.op)


def _tuned(workload: Workload, name: str, build: Build) -> Choice:
    """Return the backend's fastest settings, on which all ranks agree.

    The passes run one after another, so each is tried with the others left at their defaults.
    """
    start = everywhere(name, len(workload.call.products))
    best = start
    for slots, tunings in workload.call.knobs(name):
        is_timed = workload.backward or any(direction == FORWARD for _, direction in slots)
        if is_timed and len(tunings) > 1:
            runs = {tuning: build(with_tuning(start, slots, tuning)).run for tuning in tunings}
            timings = time_interleaved({tuning: run for tuning, run in runs.items() if run}, _TUNING_ROUNDS)
            best = with_tuning(best, slots, min(timings, key=lambda tuning: timings[tuning].median))
    return best


def _failure_on_any_rank(action: Callable[[], Any]) -> str:
    try:
        action()
        problem = ""
    except jax.errors.JaxRuntimeError as error:
        problem = str(error).partition("\n")[0][:200]
    return max(all_gather("timing", problem))
