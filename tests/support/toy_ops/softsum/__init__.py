"""A whole op in one folder: the sum over the tokens of `tanh(x * scale)`. It is here to show up in the commands."""

from te_cgemm._src.core.op import LayerName, Op


class Softsum(Op):
    name = "softsum"
    key_names = (name,)
    backends = ("xla", "detour")
    layers = (LayerName(name),)

    def workload_type(self):
        from .workload import SoftsumWorkload

        return SoftsumWorkload


OP = Softsum()
