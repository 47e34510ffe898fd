"""A whole backend in one file. As a script, it is the command line with this backend listed."""

from dataclasses import dataclass

import jax

from te_cgemm._src.core.op import Status
from te_cgemm._src.ops.linear import backends
from te_cgemm._src.ops.linear.backends.base import Runtime
from te_cgemm._src.ops.linear.backends.xla import Xla


@dataclass(frozen=True)
class Detours:
    detours: int = 0


class ToyRuntime(Runtime):
    def status(self):
        return Status(True, "is for playing")


@dataclass(frozen=True)
class Toy(Xla):
    """Plain collectives, after as many needless detours as it is tuned to."""

    name = "toy"
    runtime = ToyRuntime()
    modelled_passes = ()

    settings: Detours = Detours()

    @classmethod
    def refusals(cls, plan, forced):
        return ["toys are never float16; use another dtype"] if plan.dtype == "float16" else []

    @classmethod
    def tunings(cls, mesh, sizes, backward):
        return [(("detours", 300),), (("detours", 0),)]

    def gemm_scatter(self, ctx, x, weights):
        x = jax.lax.fori_loop(0, self.settings.detours, lambda _, x: x[:, ::-1], x[0])
        return super().gemm_scatter(ctx, (x,), weights)


if __name__ == "__main__":
    backends.LISTED["toy"] = "__main__:Toy"
    from te_cgemm._src.tools.commands import main

    main()
