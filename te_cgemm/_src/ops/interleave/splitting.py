"""From a jaxpr on the whole batch to a program on its two halves, which gives the same results.

An equation that treats the sequences apart runs once for each half. A sum over the batch adds the halves' sums. Any
other equation gets its operands joined again, so dropout's masks, FP8's scales and batch statistics stay as they are.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from te_cgemm._src.core.halves import HALVES, BatchDim
from te_cgemm._src.ops.interleave.batch_rules import Split, half_parameters, split_of, types_of
from te_cgemm._src.ops.interleave.builder import BOTH, Array, Builder, Run, fits
from te_cgemm._src.ops.interleave.durations import work_of
from te_cgemm._src.ops.interleave.exposure import Exposure
from te_cgemm._src.ops.interleave.fence import fence
from te_cgemm._src.ops.interleave.forms import Form, in_form, new_argument
from te_cgemm._src.ops.interleave.graph import Region, Value, Work
from te_cgemm._src.ops.interleave.loops import Scan
from te_cgemm._src.ops.interleave.program import Program

# The primitives that only call a jaxpr, with the parameter that holds it.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class SplitJaxpr(NamedTuple):
    program: Program
    forms: Sequence[Form]  # Those of its results.
    batches: Sequence[BatchDim | None]  # Where they have the batch, also if they are given whole.
    takes_turns: bool
    exposed_by: Sequence[str]  # For each transfer of a layer that is not split, the operation that is to blame.


def split_jaxpr(jaxpr: Any, inputs: Sequence[Form], outputs: Sequence[Form]) -> SplitJaxpr:
    """`outputs` are the forms of the first results. The others keep the form in which they are made."""
    splitter = _Splitter(next((form.batch.sequences for form in inputs if form.batch), 1))
    builder = splitter.builder
    arguments = list(map(partial(new_argument, builder), jaxpr.in_avals, inputs))
    results = splitter.call(jaxpr, arguments)
    forms = [*outputs, *map(Form.of, results[len(outputs) :])]
    returned = list(map(partial(in_form, builder), results, forms))
    awaited = jax.tree.leaves([values for values, result in zip(returned, results, strict=True) if result.batch])
    program = Program(list(map(partial(in_form, builder), arguments, inputs)), returned, awaited)
    takes_turns = bool(program.steps) or splitter.has_turns_in_a_loop
    return SplitJaxpr(program, forms, [result.batch for result in results], takes_turns, splitter.exposure.causes)


class _Splitter:
    def __init__(self, sequences: int) -> None:
        self.builder = Builder()
        self.has_turns_in_a_loop = False
        self.exposure = Exposure()
        self._sequences = sequences

    def call(self, jaxpr: Any, arguments: Sequence[Array]) -> list[Array]:
        """Add the nodes of a jaxpr, and return its results."""
        builder = self.builder
        consts = jaxpr.consts if isinstance(jaxpr, ClosedJaxpr) else ()
        jaxpr = jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr
        arrays = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, const in zip(jaxpr.constvars, consts, strict=True):
            arrays[variable] = Array(variable.aval, Value(constant=const))

        def read(atom: Any) -> Array:
            return Array(atom.aval, Value(constant=atom.val)) if isinstance(atom, Literal) else arrays[atom]

        caller = builder.source
        for eqn in jaxpr.eqns:
            builder.source = eqn.source_info.replace(name_stack=caller.name_stack + eqn.source_info.name_stack)
            arrays.update(zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars))), strict=True))
        builder.source = caller
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        name = eqn.primitive.name
        is_global = self.builder.region is None
        if not any(operand.batch or operand.whole.halves for operand in operands):
            return self._whole(eqn, operands)
        if name in _CALLS and not _has_shardings(eqn):
            return self.call(eqn.params[_CALLS[name]], operands)
        if name == "remat2":
            return self.call(eqn.params["jaxpr"], self._held_back(operands) if eqn.params["prevent_cse"] else operands)
        if name == "optimization_barrier":
            return self._barrier(operands)
        if name == "shard_map" and is_global:
            return self._shard_map(eqn, operands)
        if name == "scan" and is_global and eqn.params["length"]:
            return self._scan(eqn, operands)
        if name == "split" and (halves := self._taken_apart(eqn, *operands)):
            return halves
        if name == "concatenate" and (joined := self._put_together(eqn, operands)):
            return [joined]
        split = next(_splits(eqn, operands), None)
        return self._in_halves(eqn, operands, split) if split else self._whole(eqn, operands)

    def _whole(self, eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
        avals = types_of(eqn.outvars)
        run = partial(_bind, eqn, eqn.params)
        work = work_of(eqn, self.builder.region)
        results = self.builder.add(run, [operand.whole for operand in operands], avals, None, work)
        batches = [_likely_batch(aval, operands) for aval in avals]
        if any(operand.batch for operand in operands):
            self.exposure.note_join(eqn, keeps_batch=any(batches))
        if results and results[0].halves == BOTH:
            self.exposure.note_work_on_both_halves(eqn, str(self.builder.source.name_stack))
        return list(map(self.builder.from_whole, avals, results, batches))

    def _in_halves(self, eqn: JaxprEqn, operands: Sequence[Array], split: Split) -> list[Array]:
        builder = self.builder
        avals = types_of(eqn.outvars)
        kind, seconds = work_of(eqn, builder.region)
        halves: list[list[Value]] = []
        for half in HALVES:
            values = [
                builder.halves(operand, batch)[half] if batch else operand.whole
                for operand, batch in zip(operands, split.operands, strict=True)
            ]
            run: Run = partial(_bind, eqn, half_parameters(eqn, split, half))
            if half:  # The sum is part of the second half's node, so that XLA can make it a GEMM's epilogue.
                values += [first for first, batch in zip(halves[0], split.results, strict=True) if not batch]
                run = partial(_combining, run, split)
            halves.append(builder.add(run, values, avals, half, Work(kind, seconds / len(HALVES))))
        results = []
        for aval, batch, first, second in zip(avals, split.results, *halves, strict=True):
            if not batch:
                second.halves = BOTH
            results.append(builder.from_halves(aval, [first, second], batch) if batch else Array(aval, second))
        return results

    def _taken_apart(self, eqn: JaxprEqn, array: Array) -> list[Array]:
        """Return the halves, if the program itself cuts the array into just those, as a mixture does."""
        batch = array.batch
        if batch is None or (batch.dim, batch.outer) != (eqn.params["axis"], 1):
            return []
        if tuple(eqn.params["sizes"]) != tuple(map(batch.half_length, HALVES)):
            return []
        return list(map(Array, types_of(eqn.outvars), self.builder.halves(array, batch)))

    def _put_together(self, eqn: JaxprEqn, operands: Sequence[Array]) -> Array | None:
        """Undo `_taken_apart`."""
        dim = eqn.params["dimension"]
        (aval,) = types_of(eqn.outvars)
        batch = BatchDim(dim, 1, self._sequences, aval.shape[dim] // self._sequences)
        expected = [(frozenset({half}), batch.half_length(half)) for half in HALVES]
        found = [(operand.whole.halves, operand.aval.shape[dim]) for operand in operands]
        if found != expected or not fits(aval, batch):
            return None
        return self.builder.from_halves(aval, [operand.whole for operand in operands], batch)

    def _held_back(self, operands: Sequence[Array]) -> list[Array]:
        """Return remat's operands behind fences, so that each half recomputes no sooner than its cotangent is there."""
        builder = self.builder
        batches = {operand: operand.batch for operand in operands if operand.batch}
        avals = [operand.aval for operand in batches]
        fenced = [
            builder.add(fence, [builder.halves(*pair)[half] for pair in batches.items()], avals, half)
            for half in HALVES
        ]
        held = {
            operand: builder.from_halves(operand.aval, halves, batches[operand])
            for operand, *halves in zip(batches, *fenced, strict=True)
        }
        return [held.get(operand) or self._barrier([operand])[0] for operand in operands]

    def _barrier(self, operands: Sequence[Array]) -> list[Array]:
        """Keep a barrier among the whole arrays. The steps order the halves."""
        whole = [operand for operand in operands if not operand.is_cut]
        values = self.builder.add(fence, [array.whole for array in whole], [array.aval for array in whole])
        held = {array: Array(array.aval, value, array.batch) for array, value in zip(whole, values, strict=True)}
        for array, value in zip(whole, values, strict=True):
            value.halves = array.whole.halves
        return [held.get(operand, operand) for operand in operands]

    def _shard_map(self, eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
        builder = self.builder
        params = eqn.params
        body = params["jaxpr"]
        region = Region(params["mesh"], params["newly_manual_axes"], params["check_vma"])
        shards = [
            builder.entering(operand, region, spec, variable.aval)
            for operand, spec, variable in zip(operands, params["in_specs"], body.invars, strict=True)
        ]
        builder.region = region
        results = [
            builder.leaving(result, spec, variable.aval)
            for result, spec, variable in zip(self.call(body, shards), params["out_specs"], eqn.outvars, strict=True)
        ]
        builder.region = None
        return results

    def _scan(self, eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
        """Split the body. The carry stays in halves from one trip to the next."""
        builder = self.builder
        body = eqn.params["jaxpr"]
        avals = types_of(eqn.outvars)
        carried = sum(outer.ndim == inner.ndim for outer, inner in zip(avals, body.out_avals, strict=True))
        scanned_from = sum(outer.aval.ndim == inner.ndim for outer, inner in zip(operands, body.in_avals, strict=True))
        carry_from = scanned_from - carried
        consts = list(map(Form.of, operands[:carry_from]))
        carry = [Form(operand.batch, bool(operand.batch)) for operand in operands[carry_from:scanned_from]]
        scanned = [Form.of(array) if array.batch and array.batch.dim else Form() for array in operands[scanned_from:]]
        trip = split_jaxpr(body, [*consts, *carry, *(form.moved(-1) for form in scanned)], carry)
        self.has_turns_in_a_loop |= trip.takes_turns
        self.exposure.causes += trip.exposed_by
        scan = Scan(trip.program, carry_from, carried, *(eqn.params[key] for key in ("length", "reverse", "unroll")))
        forms = [*carry, *(form.moved(1) for form in trip.forms[carried:])]
        values, tree = jax.tree.flatten(list(map(partial(in_form, builder), operands, [*consts, *carry, *scanned])))
        repeated = [aval for aval, form in zip(avals, forms, strict=True) for _ in range(1 + form.is_cut)]
        made = iter(
            builder.add(lambda *arrays: jax.tree.leaves(scan(jax.tree.unflatten(tree, arrays))), values, repeated)
        )
        return [
            builder.from_halves(aval, [next(made), next(made)], form.batch)
            if form.batch and form.is_cut
            else builder.from_whole(aval, next(made), form.batch)
            for aval, form in zip(avals, forms, strict=True)
        ]


def _splits(eqn: JaxprEqn, operands: Sequence[Array]) -> Iterator[Split]:
    """Yield the ways to split the equation. Those come first that suit an operand which exists only in halves."""
    variables = [*eqn.invars, *eqn.outvars]
    for index, operand in sorted(enumerate(operands), key=lambda pair: not pair[1].is_cut):
        if operand.batch and (split := split_of(eqn, index, operand.batch)):
            batches = [*split.operands, *split.results]
            if all(fits(variable.aval, batch) for variable, batch in zip(variables, batches, strict=True) if batch):
                yield split


def _likely_batch(aval: Any, operands: Sequence[Array]) -> BatchDim | None:
    """Guess where a result has the batch, so that the halves part again. To cut along a wrong dim is merely useless."""
    for operand in operands:
        if (batch := operand.batch) and aval.shape[: batch.dim + 1] == operand.aval.shape[: batch.dim + 1]:
            return batch
    return None


def _has_shardings(eqn: JaxprEqn) -> bool:
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def _bind(eqn: JaxprEqn, params: dict[str, Any], *arrays: jax.Array) -> Sequence[jax.Array]:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


def _combining(run: Run, split: Split, *arrays: jax.Array) -> list[jax.Array]:
    """Run the second half. The arrays after its operands are the first half's results that have no batch."""
    count = len(split.operands)
    firsts = iter(arrays[count:])
    results = zip(run(*arrays[:count]), split.results, strict=True)
    return [result if batch else split.combine(next(firsts), result) for result, batch in results]
