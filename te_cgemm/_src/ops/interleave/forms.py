"""The forms in which arrays enter and leave a program."""

from typing import Any, NamedTuple

from te_cgemm._src.core.halves import HALVES, BatchDim
from te_cgemm._src.ops.interleave.builder import BOTH, Array, Builder
from te_cgemm._src.ops.interleave.graph import Value


class Form(NamedTuple):
    batch: BatchDim | None = None
    is_cut: bool = False  # It is then a pair of halves.

    @staticmethod
    def of(array: Array) -> "Form":
        """Return the form in which the array is made."""
        return Form(array.batch, array.is_cut)

    def moved(self, dims: int) -> "Form":
        """Return the form after that many dims were added in front, or taken away."""
        return Form(self.batch.at(self.batch.dim + dims), self.is_cut) if self.batch else self


def new_argument(builder: Builder, aval: Any, form: Form) -> Array:
    if form.batch and form.is_cut:
        return builder.from_halves(aval, [Value(frozenset({half})) for half in HALVES], form.batch)
    return builder.from_whole(aval, Value(BOTH if form.batch else frozenset()), form.batch)


def in_form(builder: Builder, array: Array, form: Form) -> Any:
    """Return the array's value, or the pair of its halves."""
    return tuple(builder.halves(array, form.batch)) if form.batch and form.is_cut else array.whole
