"""Running a graph step by step, with a fence between steps. Each stretch of a region's nodes is a `shard_map`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

from te_cgemm._src.ops.interleave.fence import fence
from te_cgemm._src.ops.interleave.graph import Node, Region, Value, needed_for

Arrays = dict[Value, jax.Array]


class _Step(NamedTuple):
    paced: Sequence[Node]
    nodes: Sequence[Node]  # The paced nodes, each after the light ones that it is the first to need.


def run_in_steps(steps: Sequence[Sequence[Node]], inputs: Arrays, outputs: Sequence[Value]) -> list[jax.Array]:
    filled = list(_with_light_nodes(steps, outputs))
    order = [node for step in filled for node in step.nodes]
    last_read = {value.stored: place for place, node in enumerate(order) for value in node.operands}
    last_read |= dict.fromkeys(outputs, len(order))
    arrays = dict(inputs)
    in_memory = set(inputs)  # To fence any other value would keep XLA from fusing it away.
    finished: list[Value] = []
    done = 0

    def is_read_later(value: Value) -> bool:
        return last_read.get(value, -1) >= done

    for step in filled:
        if finished:
            fenced = list(dict.fromkeys([*finished, *_gates(step, finished, in_memory, arrays)]))
            arrays.update(zip(fenced, fence(*(arrays[value] for value in fenced)), strict=True))
        for region, group in itertools.groupby(step.nodes, lambda node: node.region):
            nodes = list(group)
            done += len(nodes)
            if region:
                arrays |= _run_on_shards(region, nodes, arrays, is_read_later)
            else:
                _run(nodes, arrays)
        finished = [value for node in step.paced for value in node.results if is_read_later(value)]
        in_memory.update(value.stored for node in step.paced for value in (*node.operands, *node.results))
    return [_read(arrays, value) for value in outputs]


def _with_light_nodes(steps: Sequence[Sequence[Node]], outputs: Sequence[Value]) -> Iterator[_Step]:
    known: set[Node] = set()
    for paced in steps:
        nodes = []
        for node in paced:
            needed = needed_for(node.results, known)
            known.update(needed)
            nodes += needed
        yield _Step(paced, nodes)
    yield _Step((), needed_for(outputs, known))


def _gates(step: _Step, finished: Sequence[Value], in_memory: set[Value], arrays: Arrays) -> Iterator[Value]:
    """Yield a value for each paced node that would not wait for the fence otherwise. Small values come first."""
    waits = set(finished)
    sources: dict[Value, list[Value]] = {}  # What each of the step's values is computed from, of those before the step.
    for node in step.nodes:
        operands = [value.stored for value in node.operands]
        own = list(dict.fromkeys(source for value in operands for source in sources.get(value, [value])))
        sources |= dict.fromkeys(node.results, own)
        able = [value for value in own if value.halves and value in in_memory]
        if node in step.paced and waits.isdisjoint(own) and able:
            gate = min(able, key=lambda value: arrays[value].size)
            waits.add(gate)
            yield gate


def _run_on_shards(region: Region, nodes: Sequence[Node], arrays: Arrays, is_kept: Callable[[Value], bool]) -> Arrays:
    made = [value for node in nodes for value in node.results]
    read = dict.fromkeys(value for node in nodes for value in node.operands if value.constant is None)
    operands = [value for value in read if value.node not in nodes]
    results = list(filter(is_kept, made))

    def on_device(*shards: jax.Array) -> list[jax.Array]:
        own = {
            value: jax.lax.squeeze(shard, (0,)) if value.is_stacked else shard
            for value, shard in zip(operands, shards, strict=True)
        }
        _run(nodes, own)
        return [jax.lax.expand_dims(own[value], (0,)) if value.is_stacked else own[value] for value in results]

    mapped = jax.shard_map(
        on_device,
        mesh=region.mesh,
        in_specs=tuple(value.spec for value in operands),
        out_specs=[value.spec for value in results],
        axis_names=region.axes,
        check_vma=region.check_vma,
    )
    return dict(zip(results, mapped(*(_read(arrays, value.stored) for value in operands)), strict=True))


def _run(nodes: Sequence[Node], arrays: Arrays) -> None:
    for node in nodes:
        names = source_info_util.current_name_stack() + node.source.name_stack
        with source_info_util.user_context(node.source.traceback, name_stack=names):
            results = node.run(*(_read(arrays, value) for value in node.operands))
        arrays.update(zip(node.results, results, strict=True))


def _read(arrays: Arrays, value: Value) -> Any:
    return arrays[value] if value.constant is None else value.constant
