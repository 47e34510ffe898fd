"""The candidates for a whole step. Each is compiled once, checked, and then timed beside the others."""

import contextlib
import hashlib
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from te_cgemm._src.compat.compiling import options_of
from te_cgemm._src.core.choice import AUTO, OFF, Choice
from te_cgemm._src.core.decisions import Decision, recording_decisions
from te_cgemm._src.core.dispatch import use_backend, use_winners
from te_cgemm._src.core.mesh import AnyMesh
from te_cgemm._src.hardware.exchange import all_gather
from te_cgemm._src.tools.tune import arguments, summaries
from te_cgemm._src.tools.tune.attempts import CandidateError, Row, attempt, figures_of, run_once
from te_cgemm._src.tools.tune.layers import OUT_OF_TIME
from te_cgemm._src.tools.tune.timing import FEWEST_ROUNDS, Deadline, Gain, Timing, sample_interleaved, seconds_of


@dataclass(eq=False)
class Program:
    """A compiled step. Candidates that lower to the same one share it."""

    compiled: Any
    arguments: arguments.Arguments
    figures: Row
    summaries: Mapping[str, summaries.Summary]

    def sample(self, count: int) -> float:
        """Return the mean time of `count` calls, without that of copying the donated arguments."""
        return statistics.fmean(seconds_of(partial(self.compiled, *self.arguments.fresh()), 1) for _ in range(count))


@dataclass(eq=False)
class StepCandidate:
    name: str
    choices: Mapping[str, Choice] | None  # None if the layers are turned off altogether.
    options: Mapping[str, Any] = field(default_factory=dict)
    decisions: Sequence[Decision] = ()
    program: Program | None = None  # None if it is not to be timed. Its row then says why.
    row: Row = field(default_factory=dict)
    timing: Timing | None = None
    gain: Gain | None = None  # Over the baseline, in the rounds of `timing`.

    def rule_out(self, **why: Any) -> None:
        self.program = None
        self.timing = None
        self.gain = None
        self.row = why

    def to_json(self) -> Row:
        row = {"name": self.name, "compiler_options": dict(self.options), **self.row}
        if self.program:
            row |= self.program.figures
        if self.timing:
            row |= {"seconds": self.timing.median, "spread": self.timing.spread}
        if self.gain:
            row["speedup"] = self.gain.median
        return row


class WholeStep:
    """The candidates of one step, in the order in which they were added. The first is the baseline."""

    def __init__(
        self, args: Sequence[Any], mesh: AnyMesh | None, deadline: Deadline, say: Callable[[str], None]
    ) -> None:
        self.candidates: list[StepCandidate] = []
        self.compilations = 0
        self.longest_build = 0.0  # The most seconds that adding a candidate has taken.
        self._longest_call = 0.0
        self._args = args
        self._mesh = mesh
        self._deadline = deadline
        self._say = say
        self._programs: dict[str, Program] = {}

    def lower(self, step: Any, choices: Mapping[str, Choice] | None) -> tuple[Any, list[Decision]]:
        with contextlib.ExitStack() as blocks:
            blocks.enter_context(use_backend(OFF if choices is None else AUTO))
            blocks.enter_context(use_winners(choices or {}))
            decisions = blocks.enter_context(recording_decisions())
            return step.lower(*self._args), decisions

    def add(self, step: Any, candidate: StepCandidate) -> StepCandidate:
        """Compile the candidate and run it once, if there is time. A failure becomes its row."""
        self.candidates.append(candidate)
        if not self._deadline.leaves(self.longest_build + self.seconds_to_time(0)):
            candidate.rule_out(skipped=OUT_OF_TIME)
            return candidate
        self._say(f"compiling the whole step: {candidate.name}")
        began = time.monotonic()
        try:
            lowered, candidate.decisions = attempt("is left out", partial(self.lower, step, candidate.choices))
            candidate.program = self._program_of(lowered, candidate.options)
        except CandidateError as error:
            candidate.rule_out(skipped=str(error))
        self.longest_build = max(self.longest_build, time.monotonic() - began)
        return candidate

    def time(self, candidates: Sequence[StepCandidate], rounds: int, deadline: Deadline) -> None:
        """Give the baseline and these candidates new timings, all from the same rounds."""
        baseline = self.candidates[0]
        able = {candidate: candidate.program for candidate in (baseline, *candidates) if candidate.program}
        self._say(f"timing the whole step: {', '.join(candidate.name for candidate in able)}")
        samplers = {program: program.sample for program in able.values()}
        timings = sample_interleaved(samplers, rounds, lambda: None, deadline)
        for candidate, program in able.items():
            candidate.timing = timings[program]
            candidate.gain = baseline.timing and Gain.of(timings[program], baseline.timing)

    def seconds_to_time(self, samples: int) -> float:
        """Return how long that many samples would take, with the last timing, which every answer needs."""
        return (samples + 3 * (FEWEST_ROUNDS + 1)) * self._longest_call

    def _program_of(self, lowered: Any, added: Mapping[str, Any]) -> Program:
        own = arguments.of_jax(lowered)
        options = options_of(own) | dict(added)
        text = own.as_text() + json.dumps(options, sort_keys=True, default=str)
        # Ranks share a program only if all of them can, or some would skip a compilation that others wait in.
        identity = "".join(all_gather("timing", hashlib.sha256(text.encode()).hexdigest()))
        if identity not in self._programs:
            self.compilations += 1
            compiled = attempt("does not compile", lambda: lowered.compile(dict(added) or None))
            args = arguments.Arguments(self._args, own)

            def run() -> Any:
                fresh = args.fresh()
                return {"results": compiled(*fresh), "arguments": arguments.changed_in_place(fresh)}

            found = summaries.summarize(run_once(arguments.of_jax(compiled), run))
            figures = figures_of(arguments.of_jax(compiled), self._mesh, options)
            self._programs[identity] = Program(compiled, args, figures, found)
            self._longest_call = max(self._longest_call, self._programs[identity].sample(1))
        return self._programs[identity]
