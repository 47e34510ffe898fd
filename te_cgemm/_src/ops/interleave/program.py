"""A graph with its inputs, its outputs and its steps, which can be called."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from te_cgemm._src.ops.interleave.graph import Node, Value
from te_cgemm._src.ops.interleave.running import run_in_steps
from te_cgemm._src.ops.interleave.schedule import steps_for


@dataclass(frozen=True)
class Program:
    """Each entry of `inputs` and of `outputs` is a value, or a pair of them for the two halves."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    awaited: Sequence[Value]  # The outputs that have the batch.

    @cached_property
    def steps(self) -> list[list[Node]]:
        return steps_for(jax.tree.leaves(self.outputs), self.awaited)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        inputs = dict(zip(jax.tree.leaves(self.inputs), jax.tree.leaves(arguments), strict=True))
        # An argument that is passed on stays the very same array, or a scan would save a copy of each weight.
        outputs = [value for value in jax.tree.leaves(self.outputs) if value not in inputs]

        @jax.jit
        def interleaved(*arrays: jax.Array) -> list[jax.Array]:
            return run_in_steps(self.steps, dict(zip(inputs, arrays, strict=True)), outputs)

        arrays = inputs | dict(zip(outputs, interleaved(*inputs.values()), strict=True))
        return jax.tree.map(arrays.__getitem__, list(self.outputs))
