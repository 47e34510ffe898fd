"""A layer's grouped GEMMs as a call for dispatch, which chooses between the kernels and the loop."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from te_cgemm._src.core.call import Call, Proposal
from te_cgemm._src.core.choice import everywhere
from te_cgemm._src.hardware.known import compute_capability
from te_cgemm._src.hardware.specs import HOPPER
from te_cgemm._src.ops.grouped_gemm import KERNEL, LOOP, OP


@dataclass(frozen=True)
class GroupedCall(Call):
    op = OP

    dtype: np.dtype
    in_fp8: bool

    @property
    def plain_obstacle(self) -> str:
        return "XLA has no grouped GEMM of its own."

    def describe(self) -> dict[str, Any]:
        product = {"op": OP.name, "rows": self.tokens[0], "weights": self.products[0].weights_shape}
        return {"dtype": self.dtype.name, "fp8": self.in_fp8, "products": [product]}

    def propose(self) -> Proposal:
        refusals = self.refusals(KERNEL, forced=False)
        if not refusals:
            return Proposal(everywhere(KERNEL, 1), "the kernels can run this call")
        warning = (
            f"This call runs as a loop of plain GEMMs, which is slower, because {refusals[0]}. To accept that, set "
            f"{OP.variable}={LOOP}."
        )
        return Proposal(everywhere(LOOP, 1), refusals[0], warning if compute_capability(self.mesh) else "")

    def refusals(self, backend: str, forced: bool) -> list[str]:
        capability = compute_capability(self.mesh)
        if backend == LOOP or (capability == HOPPER and self.dtype.itemsize == 2):
            return []
        return [
            f"the grouped GEMM's kernels need 16-bit activations on a Hopper GPU, and this call has {self.dtype} on "
            f"compute capability {capability}"
        ]
