"""The output projection and its softmax cross-entropy, in pieces, so that no device holds its whole share of logits."""

from typing import TYPE_CHECKING

from te_cgemm._src.core.choice import PLAIN
from te_cgemm._src.core.op import LayerName, Op
from te_cgemm._src.core.workload.shapes import Shapes
from te_cgemm._src.core.workload.sizing import MeshSizes, SizeFlags, Sizing, round_up

if TYPE_CHECKING:
    from te_cgemm._src.core.workload.base import Workload

_COLUMNS_MULTIPLE = 128


class VocabularySizing(Sizing):
    """The sizes of the loss, whose vocabulary is the layers' number of output features."""

    def for_speed(self, flags: SizeFlags, mesh: MeshSizes) -> Shapes:
        vocabulary = round_up(self.usual(flags).vocabulary, _COLUMNS_MULTIPLE * mesh.tpsp)
        return super().for_speed(flags._replace(ffn=flags.ffn or vocabulary), mesh)


class CrossEntropy(Op):
    name = "cross_entropy"
    key_names = (name,)
    backends = (PLAIN,)  # Each piece takes plain collectives.
    layers = (LayerName("linear_cross_entropy"),)
    sizing = VocabularySizing()

    def workload_type(self) -> "type[Workload]":
        from te_cgemm._src.ops.cross_entropy.workload import LossWorkload

        return LossWorkload


OP = CrossEntropy()
