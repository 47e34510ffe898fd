"""`interleave`: a block runs on two halves of the batch in turn, so that one's transfers lie beside the other's work.

`splitting.py` turns a jaxpr into a graph of halves, `schedule.py` puts that in steps, and `running.py` runs them.
"""

from typing import TYPE_CHECKING

from te_cgemm._src.core.choice import PLAIN
from te_cgemm._src.core.op import LayerName, Op
from te_cgemm._src.core.workload.shapes import Shapes
from te_cgemm._src.core.workload.sizing import MeshSizes, SizeFlags, Sizing, round_up

if TYPE_CHECKING:
    from te_cgemm._src.core.workload.base import Workload


class HalvesSizing(Sizing):
    def for_check(self, flags: SizeFlags, mesh: MeshSizes) -> Shapes:
        """Give each device three sequences, so that the halves are unequal."""
        return super().for_check(flags._replace(batch=flags.batch or 3 * mesh.dp), mesh)

    def for_speed(self, flags: SizeFlags, mesh: MeshSizes) -> Shapes:
        batch = round_up(self.usual(flags).batch, 2 * mesh.dp)
        return super().for_speed(flags._replace(batch=flags.batch or batch), mesh)


class Interleave(Op):
    name = "interleave"
    key_names = (name,)
    backends = (PLAIN,)  # Each half takes whole collectives.
    layers = (LayerName(name),)
    recipes = ("Float8CurrentScaling", "DelayedScaling", "MXFP8BlockScaling")
    sizing = HalvesSizing()
    encloses_calls = True

    def workload_type(self) -> "type[Workload]":
        from te_cgemm._src.ops.interleave.workload import InterleavedMlp

        return InterleavedMlp


OP = Interleave()
