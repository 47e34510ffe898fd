"""The grouped GEMM, which multiplies each run of rows by a matrix of its own. The commands reach it through `moe`."""

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.core.op import Op

KERNEL = "kernel"
LOOP = "loop"


class GroupedGemm(Op):
    name = "grouped_gemm"
    key_names = (name,)
    backends = (KERNEL, LOOP)
    variable = Variable.GROUPED_GEMM


OP = GroupedGemm()
