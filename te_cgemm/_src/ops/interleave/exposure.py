"""Finding the transfers that a layer has left whole for the other half to hide, and that then could not be split."""

from jax.extend.core import JaxprEqn, jaxprs_in_params

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core.annotations import Scope
from te_cgemm._src.core.choice import PLAIN
from te_cgemm._src.core.mesh import as_axes, roles_of
from te_cgemm._src.ops.interleave.durations import TRANSFERS


class Exposure:
    def __init__(self) -> None:
        self.causes: list[str] = []  # One for each such transfer.
        self._suspect = "what mixes sequences"  # Or else the last operation to take the batch and hide it.

    def note_join(self, eqn: JaxprEqn, keeps_batch: bool) -> None:
        has_body = any(True for _ in jaxprs_in_params(eqn.params))
        if eqn.primitive.name not in TRANSFERS and (has_body or not keeps_batch):
            self._suspect = f"`{eqn.primitive.name}`"

    def note_work_on_both_halves(self, eqn: JaxprEqn, names: str) -> None:
        """`names` is the equation's whole name stack."""
        mesh = ambient_mesh()
        scope = Scope.read(names)
        if eqn.primitive.name in TRANSFERS and mesh and scope and scope.backend == PLAIN:
            moves_weights = set(as_axes(eqn.params["axis_name"])) <= set(roles_of(mesh).batch)
            self.causes += [] if moves_weights else [self._suspect]
        for jaxpr in jaxprs_in_params(eqn.params):
            for inner in jaxpr.eqns:
                self.note_work_on_both_halves(inner, f"{names}/{inner.source_info.name_stack}")
