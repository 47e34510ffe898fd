"""Reading from a compiled program which backends it really holds."""

import re
from collections import Counter
from collections.abc import Sequence

from te_cgemm.backends.base import GATHERS, PASSES, PERMUTES, SCATTERS
from te_cgemm.collectives import CollectiveOp
from te_cgemm.mesh import AnyMesh, roles_of, size_of
from te_cgemm.selection.picks import Choice, label

_COLLECTIVE = re.compile(r" (all-gather|reduce-scatter|all-to-all|all-reduce|collective-permute)(?:-start)?\((.*)")
_SCOPE = re.compile(r"te_cgemm\.[\w-]+\.\w+\.(?:forward|backward)")
_OPCODES = {GATHERS: ["all-gather"], SCATTERS: ["reduce-scatter", "all-to-all"], PERMUTES: ["collective-permute"]}


def collectives_by_scope(hlo: str) -> Counter[tuple[str, str]]:
    """Counts by the layer's scope, which is empty outside our layers, and the kind of collective."""
    found: Counter[tuple[str, str]] = Counter()
    for kind, rest in _COLLECTIVE.findall(hlo):
        scope = _SCOPE.search(rest)
        found[scope[0] if scope else "", kind] += 1
    return found


def backend_problems(hlo: str, choice: Choice, ops: Sequence[CollectiveOp], mesh: AnyMesh) -> list[str]:
    """Empty if each pass of each collective left the footprint of its backend."""
    collectives, lines, problems = collectives_by_scope(hlo), hlo.splitlines(), []
    size = size_of(roles_of(mesh).tpsp, mesh)
    for op, pair in zip(ops, choice, strict=True):
        footprints = {
            f"te_cgemm.{pick.name}.{op.value}.{name}": pick.backend.footprint(mesh, size, op.is_all_gather, bool(i))
            for i, (pick, name) in enumerate(zip(pair, PASSES, strict=True))
        }
        faults = [f"nothing named {scope}" for scope in footprints if scope not in hlo]
        for kind, opcodes in _OPCODES.items() if size > 1 else ():
            # Both passes count together, because XLA may merge their gathers and keep either name.
            found = sum(collectives[scope, opcode] for scope in footprints for opcode in opcodes)
            wanted = [each[kind] for each in footprints.values() if kind in each]
            least = max(wanted, default=0) if kind == GATHERS else sum(wanted)
            if found < least or (found and not wanted):
                faults.append(f"{found} {kind} in place of {least}")
        for scope, footprint in footprints.items() if size > 1 else ():
            for target in footprint.keys() - _OPCODES.keys():
                found = sum(scope in line and target in line for line in lines)
                faults += [f"{found} calls of {target} in {scope}"] * (found < footprint[target])
        if faults:
            has = " and ".join(faults)
            problems.append(f"the backend {label((pair,))} did not run: for {op.value}, the compiled program has {has}")
    return problems
