"""Reading from a compiled program which backends it really holds."""

from collections import Counter
from collections.abc import Sequence

from te_cgemm._src.backends.base import GATHERS, PASSES, PERMUTES, SCATTERS
from te_cgemm._src.backends.marks import Scope
from te_cgemm._src.partition.collectives import CollectiveOp
from te_cgemm._src.partition.mesh import AnyMesh, roles_of, size_of
from te_cgemm._src.selection.picks import Choice, label
from te_cgemm._src.tools import hlo

_OPCODES = {GATHERS: ["all-gather"], SCATTERS: ["reduce-scatter", "all-to-all"], PERMUTES: ["collective-permute"]}


def backend_problems(text: str, choice: Choice, ops: Sequence[CollectiveOp], mesh: AnyMesh) -> list[str]:
    """Empty if each pass of each collective left the footprint of its backend."""
    size, problems = size_of(roles_of(mesh).tpsp, mesh), []
    instructions = [(Scope.read(each.op_name), each) for each in hlo.parse(text.splitlines()).instructions()]
    counts: Counter[tuple[Scope | None, str | None]] = Counter()
    for scope, instruction in instructions:
        # XLA may combine independent gathers into one with several operands.
        counts[scope, instruction.collective] += len(instruction.operands) if instruction.collective else 1
    for op, pair in zip(ops, choice, strict=True):
        footprints = {
            Scope(pick.name, op.value, name): pick.backend.footprint(mesh, size, pick.tuning, op.is_all_gather, bool(i))
            for i, (pick, name) in enumerate(zip(pair, PASSES, strict=True))
        }
        faults = [f"nothing named {scope}" for scope in footprints if all(scope != named for named, _ in counts)]
        for kind, opcodes in _OPCODES.items() if size > 1 else ():
            # Both passes count together, because XLA may merge their whole gathers and keep either name.
            found = sum(counts[scope, opcode] for scope in footprints for opcode in opcodes)
            wanted = [each[kind] for each in footprints.values() if kind in each]
            least = 1 if kind == GATHERS and set(wanted) == {1} else sum(wanted)
            if found < least or (found and not wanted):
                faults.append(f"{found} {kind} in place of {least}")
        for scope, footprint in footprints.items() if size > 1 else ():
            for target in footprint.keys() - _OPCODES.keys():
                found = sum(named == scope and target in each.attributes for named, each in instructions)
                faults += [f"{found} calls of {target} in {scope}"] * (found < footprint[target])
        if faults:
            has = " and ".join(faults)
            problems.append(f"the backend {label((pair,))} did not run: for {op.value}, the compiled program has {has}")
    return problems
