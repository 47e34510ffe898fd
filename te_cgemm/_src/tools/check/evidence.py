"""Reading from a compiled program which backends it really holds."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from te_cgemm._src.core.annotations import OVERFLOW, Scope
from te_cgemm._src.core.workload.footprint import ALL_TO_ALLS, GATHERS, PERMUTES, SCATTERS, Footprints
from te_cgemm._src.tools import hlo

_OPCODES = {
    GATHERS: {"all-gather"},
    SCATTERS: {"reduce-scatter", "all-to-all"},  # Between CPU processes, one may be made of the other.
    PERMUTES: {"collective-permute"},
    ALL_TO_ALLS: {"all-to-all"},
}


def backend_problems(text: str, expected: Sequence[Footprints]) -> list[str]:
    """Return a line for each group of passes that has not left the footprints of its backends."""
    by_scope: defaultdict[Scope | None, list[hlo.Instruction]] = defaultdict(list)
    for instruction in hlo.parse(text.splitlines()).instructions():
        if OVERFLOW not in instruction.op_name:
            by_scope[Scope.read(instruction.op_name)].append(instruction)
    problems = []
    for footprints in expected:
        if faults := list(_faults(footprints, by_scope)):
            backends = "/".join(dict.fromkeys(scope.backend for scope in footprints))
            collective = next(iter(footprints)).op
            has = " and ".join(faults)
            problems.append(f"the backend {backends} did not run: for {collective}, the compiled program has {has}")
    return problems


def _faults(footprints: Footprints, by_scope: Mapping[Scope | None, Sequence[hlo.Instruction]]) -> Iterator[str]:
    for scope, footprint in footprints.items():
        if not by_scope[scope]:
            yield f"nothing named {scope}"
        for target in footprint.keys() - _OPCODES.keys():
            calls = sum(target in instruction.attributes for instruction in by_scope[scope])
            if calls < footprint[target]:
                yield f"{calls} calls of {target} in {scope}"
    if not any(footprints.values()):
        return
    counts: Counter[str | None] = Counter()
    for instruction in itertools.chain.from_iterable(by_scope[scope] for scope in footprints):
        # XLA may combine independent collectives into one with several operands. An all-to-all's are its parts.
        counts[instruction.collective] += 1 if instruction.collective == "all-to-all" else len(instruction.operands)
    explained = {opcode for footprint in footprints.values() for kind in footprint for opcode in _OPCODES.get(kind, ())}
    for kind, opcodes in _OPCODES.items():
        wanted = [footprint[kind] for footprint in footprints.values() if kind in footprint]
        # Two passes' whole gathers of one value may become one.
        least = 1 if kind == GATHERS and set(wanted) == {1} else sum(wanted)
        found = sum(counts[opcode] for opcode in (opcodes if wanted else opcodes - explained))
        if found < least or (found and not wanted):
            yield f"{found} {kind} in place of {least}"
