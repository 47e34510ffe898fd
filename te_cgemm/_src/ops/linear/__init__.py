"""Dense layers and MLPs: a GEMM with an all-gather before it, or a reduce-scatter after it."""

from typing import TYPE_CHECKING

from te_cgemm._src.core.choice import Tuning
from te_cgemm._src.core.op import LayerName, Op, Status
from te_cgemm._src.ops.linear.backends import LISTED, named

if TYPE_CHECKING:
    from te_cgemm._src.core.workload.base import Workload

MLP = "layernorm_mlp"


class Linear(Op):
    name = "linear"
    key_names = ("all_gather", "reduce_scatter")
    backends = LISTED.keys()
    layers = (
        LayerName("dense", takes_collective=True, is_default=True),
        LayerName("gemm", takes_collective=True),
        LayerName("layernorm_dense", takes_collective=True),
        LayerName(MLP, is_default=True),
    )
    recipes = ("Float8CurrentScaling", "DelayedScaling", "MXFP8BlockScaling")

    def workload_type(self) -> "type[Workload]":
        from te_cgemm._src.ops.linear.workload import LinearWorkload

        return LinearWorkload

    def status(self, backend: str) -> Status:
        return named(backend).runtime.status()

    def require_tuning(self, backend: str, tuning: Tuning) -> None:
        named(backend).tuned(tuning)

    def join_job(self) -> None:
        for backend in LISTED:
            named(backend).runtime.join_job()


OP = Linear()
