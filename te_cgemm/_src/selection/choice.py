"""Which backend runs each pass of a call, and why."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from te_cgemm._src import backends
from te_cgemm._src.backends.base import Backend, Call
from te_cgemm._src.backends.gemms import Gemms
from te_cgemm._src.backends.links import Links
from te_cgemm._src.compat.meshes import device_kind
from te_cgemm._src.config import contexts
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.fp8.sets import QuantizerSet
from te_cgemm._src.partition.plan import Plan
from te_cgemm._src.selection import winners
from te_cgemm._src.selection.fastest import with_settings
from te_cgemm._src.selection.known import hardware_of, kind_of
from te_cgemm._src.selection.picks import Choice, Pick, backends_in, everywhere, needs_order
from te_cgemm._src.selection.subjects import DenseSubject, Subject

_COVERED = "under overlap_with, other layers' GEMMs hide plain collectives in the backward pass"


@dataclass(frozen=True)
class Strategy:
    forward: Backend
    backward: Backend
    in_order: bool


@dataclass(frozen=True)
class Decision:
    op: str
    tokens: tuple[int, ...]
    kernel: tuple[int, ...]
    picks: tuple[Pick, ...]
    reason: str
    call: str  # The key under which a benchmark saves its winner, as JSON.

    @property
    def forward(self) -> str:
        return self.picks[0].name

    @property
    def backward(self) -> str:
        return self.picks[1].name

    def to_json(self) -> dict[str, Any]:
        names = ("op", "tokens", "kernel", "forward", "backward", "reason")
        return {name: getattr(self, name) for name in names} | {"tunings": [dict(pick.tuning) for pick in self.picks]}


@dataclass(eq=False)
class _Log:
    decisions: list[Decision] = field(default_factory=list)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the collective layers that are called inside on one backend.

    Args:
        name: "auto", or a backend that `te-cgemm doctor` lists. Any other name is a `ValueError`. A layer that the
            backend cannot run raises `NotImplementedError` with the reason, and never falls back.
    """
    with contexts.backend(_known(f"use_backend({name!r})", name)):
        yield


@contextmanager
def recording_decisions() -> Iterator[list[Decision]]:
    """The choices made inside. Jitted functions are traced afresh, so that none is missed."""
    log = _Log()
    with contexts.decision_log(log):
        yield log.decisions


def requested_backend() -> str | Choice:
    if contexts.collectives_off.value:
        return backends.PLAIN
    variable = Variable.BACKEND.read() or backends.AUTO
    return contexts.backend.value or _known(f"{Variable.BACKEND}={variable!r}", variable)


def choose(plan: Plan, quantizers: Sequence[QuantizerSet], may_decline: bool = False) -> tuple[Strategy, ...]:
    """A strategy for each of the plan's products, given a quantizer set for each. It changes no state.

    With `may_decline`, there are none if a plain dot is best.
    """
    subject = DenseSubject(Call(plan, quantizers, by_name=requested_backend() != backends.AUTO))
    found, reason = decide(subject)
    choice = found or everywhere(backends.PLAIN, len(plan.products))
    if plan.in_relay and len(choice) == 1 and not subject.call.by_name:
        choice, reason = ((choice[0][0], Pick(backends.PLAIN)),), f"{reason}; {_COVERED}"
    choice = with_settings(choice, subject.call, hardware_of(kind_of(plan.mesh)))
    record(subject, choice, reason)
    if may_decline and not found:
        return ()
    parts, plans = (Gemms(plan.precision), Links(plan.group)), (replace(plan, dtype=plan.out_dtype or plan.dtype), plan)
    return tuple(
        Strategy(
            forward.backend(plans[0], *parts, forward.tuning),
            backward.backend(plans[1], *parts, backward.tuning),
            needs_order(choice),
        )
        for forward, backward in choice
    )


def declines(plan: Plan, quantizers: Sequence[QuantizerSet]) -> bool:
    """Whether a call with transfers to hide would still be best as a plain dot."""
    call = Call(plan, quantizers, by_name=False)
    return requested_backend() == backends.AUTO and plan.group.size > 1 and not _automatic(DenseSubject(call))[0]


def decide(subject: Subject) -> tuple[Choice | None, str]:
    """With the reason. There is no choice if plain collectives are best."""
    requested = requested_backend()
    return _automatic(subject) if requested == backends.AUTO else _as_asked(subject, requested)


def record(subject: Subject, choice: Choice, reason: str) -> None:
    if log := contexts.decision_log.value:
        log.decisions += [
            Decision(op, subject.plan.tokens.shape, weights, pair, reason, json.dumps(_describe(subject)))
            for (op, weights), pair in zip(subject.products, choice, strict=True)
        ]


def _known(source: str, name: str) -> str:
    if name not in (names := (backends.AUTO, *backends.LISTED)):
        raise ValueError(f"{source}: unknown backend. Choose one of {', '.join(names)}.")
    return name


def _describe(subject: Subject) -> dict[str, Any]:
    return {"device": device_kind(subject.plan.mesh), "devices": subject.plan.mesh.size} | subject.describe()


def _refusals(subject: Subject, asked: Sequence[type[Backend]]) -> dict[str, str]:
    return {each.name: "; ".join(found) for each in asked if (found := subject.problems(each))}


def _as_asked(subject: Subject, requested: str | Choice) -> tuple[Choice, str]:
    choice = everywhere(requested, len(subject.products)) if isinstance(requested, str) else requested
    for name, reasons in _refusals(subject, backends_in(choice)).items():
        others = f'"{backends.PORTABLE}" or "{backends.AUTO}"'
        raise NotImplementedError(f'The backend "{name}" cannot run this call: {reasons}. Or use {others}.')
    return choice, "asked for by name"


def _automatic(subject: Subject) -> tuple[Choice | None, str]:
    count, refused = len(subject.products), {}
    if subject.plan.group.size == 1:
        return None, f"the {subject.axis} size is 1, so there is no transfer to hide"
    if entry := winners.lookup(_describe(subject)):
        saved = tuple(tuple(Pick(*each) for each in pair) for pair in winners.passes_of(entry))
        if not (refused := _refusals(subject, backends_in(saved))):
            return saved, "the winner of a saved benchmark"
        warnings.warn(f"The saved winner of a layer is not used{_why_not(refused)}.", stacklevel=2)
    for each in (each for each in backends.every() if each.is_preferred()):
        if not (against := _refusals(subject, [each])):
            return everywhere(each.name, count), f"{each.name} is preferred, and can run this call{_why_not(refused)}"
        refused |= against if each.is_present() else {}
    choice, reason = _by_device(subject)
    return choice, reason + _why_not(refused)


def _by_device(subject: Subject) -> tuple[Choice | None, str]:
    kind, count = kind_of(subject.plan.mesh), len(subject.products)
    if hardware := hardware_of(kind):
        return subject.fastest(hardware)
    if kind == "cpu":
        return everywhere(backends.PORTABLE, count), "a CPU hides nothing, so it rehearses what a GPU would run"
    reason = (
        f"there is no model of {kind}. To overlap on it, run `te-cgemm bench --save FILE` with your layer's sizes, "
        f"and set {Variable.WINNERS}=FILE"
    )
    warnings.warn(f"The collective layers are left to XLA, with no overlap, because {reason}.", stacklevel=2)
    return None, reason


def _why_not(refused: dict[str, str]) -> str:
    return "".join(f"; not {name}, because {reasons}" for name, reasons in refused.items())
