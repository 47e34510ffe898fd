import numpy as np

from te_cgemm._src.core.annotations import Scope
from te_cgemm._src.core.mesh import DP_AXIS, TPSP_AXIS
from te_cgemm._src.core.workload.base import Trial, Workload
from te_cgemm._src.core.workload.footprint import GATHERS, SCATTERS

from .api import softsum


class SoftsumWorkload(Workload):
    flops = 0

    @property
    def fields(self):
        shapes = self.shapes
        x = self.field("x", (shapes.batch, shapes.sequence, shapes.hidden), (DP_AXIS, TPSP_AXIS, None))
        return {"x": x, "scale": self.field("scale", (shapes.hidden,), (None,), 0.1, 1)}

    @property
    def cotangent(self):
        return self.field("cotangent", (self.shapes.batch, self.shapes.hidden), (DP_AXIS, None))

    def apply(self, operands, collective, state=None):
        return softsum(**operands)

    def trials(self):
        x, scale, dy = (field.take().astype(np.float64) for field in (*self.fields.values(), self.cotangent))
        slope = dy[:, None] / np.cosh(x * scale) ** 2
        expected = {"output": np.tanh(x * scale).sum(1), "d_x": slope * scale, "d_scale": (slope * x).sum((0, 1))}
        arguments = self.operands(), self.cotangent.placed_on(self.mesh)
        return [Trial(self.kind, arguments, lambda name, shard: (np.asarray(shard.data), expected[name][shard.index]))]

    def footprints(self, choice):
        name = choice[0][0].name
        # JAX derives the backward pass, so the gather's transpose has the forward pass's name.
        return [{Scope(name, "all_gather", "forward"): {GATHERS: 1, SCATTERS: 1} if name == "detour" else {}}]
