"""What becomes of a call whose plan would waste work: `auto` leaves it to XLA, and a named backend never falls back."""

import warnings

from te_cgemm._src import backends
from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.config import contexts
from te_cgemm._src.partition.collectives import CollectiveOp
from te_cgemm._src.partition.mesh import roles_of
from te_cgemm._src.partition.waste import Waste
from te_cgemm._src.selection.choice import Decision, requested_backend
from te_cgemm._src.selection.picks import everywhere


def runs_its_plan(waste: Waste | None, op: CollectiveOp) -> bool:
    obstacle = _why_not_xla()
    if contexts.collectives_off.value:
        return bool(obstacle)
    if waste and obstacle and isinstance(requested_backend(), str):  # `check` and `bench` choose theirs on purpose.
        warnings.warn(f"A layer with {op} is slow, because {waste.cause}. {obstacle} {waste.remedy}", stacklevel=2)
    return bool(obstacle or not waste)


def report_left_to_xla(waste: Waste, op: CollectiveOp, tokens: tuple[int, ...], weights: tuple[int, ...]) -> None:
    if obstacle := _why_not_xla():
        raise NotImplementedError(f"A layer with {op} cannot run, because {waste.cause}. {obstacle} {waste.remedy}")
    if waste.remedy:
        warnings.warn(f"A layer with {op} is left to XLA, with no overlap: {waste.cause}. {waste.remedy}", stacklevel=2)
    reason = f"{backends.LEFT_TO_XLA}, because {waste.cause}. {waste.remedy}".strip()
    note_plain_collectives(op, tokens, weights, reason)


def note_plain_collectives(op: CollectiveOp, tokens: tuple[int, ...], weights: tuple[int, ...], reason: str) -> None:
    """For `explain`, of a call that chooses no backend."""
    if log := contexts.decision_log.value:
        log.decisions.append(Decision(op.value, tokens, weights, everywhere(backends.PLAIN, 1)[0], reason, ""))


def _why_not_xla() -> str:
    if (mesh := ambient_mesh()) and not set(roles_of(mesh).tpsp).isdisjoint(mesh.manual_axes):
        return "XLA cannot take it over inside a shard_map over TPSP."
    if requested_backend() != backends.AUTO and not contexts.collectives_off.value:
        return f'Only the backend "{backends.AUTO}" leaves such a call to XLA.'
    return ""
