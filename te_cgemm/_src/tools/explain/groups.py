"""Which devices a collective joins, in each of the ways that XLA writes it."""

import math
import re
from collections.abc import Mapping

import numpy as np

from te_cgemm._src.hardware.calibration import CollectiveKind
from te_cgemm._src.tools.hlo import Instruction


def first_group(collective: Instruction, partitions: int) -> list[int]:
    """The devices of one group. For a permute, those of one cycle."""
    if targets := _targets(collective):
        cycle = [min(targets)]
        while (target := targets.pop(cycle[-1], None)) not in (None, cycle[0]):
            cycle.append(int(target or 0))
        return cycle
    if listed := collective.find(r"replica_groups=\{\{([\d,]+)\}"):
        return _numbers(listed)
    if size := collective.find(r"replica_groups=\[\d+,(\d+)\]<="):
        return _iota(collective.find(r"replica_groups=\[[\d,]+\]<=(\[[\d,]+\](?:T\([\d,]+\))?)"))[: int(size)].tolist()
    if described := collective.find(r"replica_groups=mesh(\[[^{]*\{[^}]*\})"):
        return _mesh_group(described)
    return list(range(partitions))


def kind_of(collective: Instruction) -> CollectiveKind:
    """The measured kind that prices it. A broadcast is taken for a one-way permute."""
    if collective.collective in tuple(CollectiveKind):
        return CollectiveKind(collective.collective)
    targets = _targets(collective)
    if targets.keys().isdisjoint(targets.values()):
        return CollectiveKind.ONE_WAY_PERMUTE
    is_swap = all(targets.get(target) == source for source, target in targets.items())
    return CollectiveKind.SWAP_PERMUTE if is_swap else CollectiveKind.RING_PERMUTE


def axes_of(group: list[int], mesh_shape: Mapping[str, int]) -> list[str]:
    if not mesh_shape or max(group) >= math.prod(mesh_shape.values()):
        return []
    coordinates = np.unravel_index(group, tuple(mesh_shape.values()))
    return [axis for axis, along in zip(mesh_shape, coordinates, strict=True) if len(set(along)) > 1]


def _targets(permute: Instruction) -> dict[int, int]:
    pairs = permute.find(r"source_target_pairs=\{((?:\{\d+,\d+\},?)+)")
    return {int(source): int(target) for source, target in re.findall(r"(\d+),(\d+)", pairs)}


def _mesh_group(described: str) -> list[int]:
    """As in `['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b':(1)2}`, where a pair after an axis takes a part of it."""
    mesh, _, chosen = described.partition("{")
    sizes = {axis: int(size) for axis, size in re.findall(r"'([^']+)'=(\d+)", mesh)}
    order = mesh.partition("device_ids=")[2]
    ids = _iota(order) if "[" in order else np.array(_numbers(order) or range(math.prod(sizes.values())))
    index: dict[str, slice] = dict.fromkeys(sizes, slice(1))
    for axis, before, size in re.findall(r"'([^']+)'(?::\((\d+)\)(\d+))?", chosen):
        span = sizes[axis] // int(before or 1)
        index[axis] = slice(0, span, span // int(size or span))
    return ids.reshape(tuple(sizes.values()))[tuple(index.values())].ravel().tolist()


def _iota(text: str) -> np.ndarray:
    dims, _, order = text.partition("T")
    return np.arange(math.prod(_numbers(dims))).reshape(_numbers(dims)).transpose(_numbers(order) or None).ravel()


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
