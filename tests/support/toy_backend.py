"""A whole backend in one file. As a script, it is the command line with this backend listed."""

from dataclasses import dataclass

import jax

from te_cgemm._src import backends
from te_cgemm._src.backends.xla import Xla


@dataclass(frozen=True)
class Toy(Xla):
    """Plain collectives, after as many needless detours as it is tuned to."""

    name = "toy"
    modelled_passes = ()

    @classmethod
    def state(cls):
        return True, "is for playing"

    @classmethod
    def refusals(cls, call):
        return ["toys are never float16; use another dtype"] * (call.plan.dtype == "float16")

    @classmethod
    def tunings(cls, mesh, sizes, backward):
        return [(("detours", 300),), (("detours", 0),)]

    @classmethod
    def require_tuning(cls, tuning):
        if dict(tuning).keys() != {"detours"}:
            raise ValueError("it takes only detours")

    def gemm_scatter(self, x, weights):
        x = jax.lax.fori_loop(0, dict(self.tuning).get("detours", 0), lambda _, x: x[:, ::-1], x[0])
        return super().gemm_scatter((x,), weights)


if __name__ == "__main__":
    backends.LISTED["toy"] = "__main__:Toy"
    from te_cgemm._src.tools.commands import main

    main()
