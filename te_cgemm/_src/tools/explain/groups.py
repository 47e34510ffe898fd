"""Which devices a collective joins, in each of the ways that XLA writes it."""

import math
import re
from collections.abc import Mapping

import numpy as np

from te_cgemm._src.hardware.calibration import CollectiveKind
from te_cgemm._src.tools.hlo import Instruction


def first_group(collective: Instruction, partitions: int) -> list[int]:
    """Return the devices of one replica group, or those of one cycle of a permute."""
    if targets := _targets(collective):
        return _first_cycle(targets)
    if listed := collective.find(r"replica_groups=\{\{([\d,]+)\}"):
        return _numbers(listed)
    if size := collective.find(r"replica_groups=\[\d+,(\d+)\]<="):
        order = collective.find(r"replica_groups=\[[\d,]+\]<=(\[[\d,]+\](?:T\([\d,]+\))?)")
        return _iota(order)[: int(size)].tolist()
    if described := collective.find(r"replica_groups=mesh(\[[^{]*\{[^}]*\})"):
        return _mesh_group(described)
    return list(range(partitions))


def collective_kind(collective: Instruction) -> CollectiveKind:
    """Return the calibrated kind that prices the collective. A broadcast is taken for a one-way permute."""
    if collective.collective in tuple(CollectiveKind):
        return CollectiveKind(collective.collective)
    targets = _targets(collective)
    if targets.keys().isdisjoint(targets.values()):
        return CollectiveKind.ONE_WAY_PERMUTE
    is_swap = all(targets.get(target) == source for source, target in targets.items())
    return CollectiveKind.SWAP_PERMUTE if is_swap else CollectiveKind.RING_PERMUTE


def axes_of(group: list[int], mesh_shape: Mapping[str, int]) -> list[str]:
    """Return the mesh axes along which the group's devices differ."""
    if not mesh_shape or max(group) >= math.prod(mesh_shape.values()):
        return []
    coordinates = np.unravel_index(group, tuple(mesh_shape.values()))
    return [axis for axis, along in zip(mesh_shape, coordinates, strict=True) if len(set(along)) > 1]


def _first_cycle(targets: dict[int, int]) -> list[int]:
    """Follow the pairs from the lowest source until they return to it or end. This consumes `targets`."""
    cycle = [min(targets)]
    while True:
        target = targets.pop(cycle[-1], None)
        if target is None or target == cycle[0]:
            return cycle
        cycle.append(target)


def _targets(permute: Instruction) -> dict[int, int]:
    """Return the device to which each source sends."""
    pairs = permute.find(r"source_target_pairs=\{((?:\{\d+,\d+\},?)+)")
    return {int(source): int(target) for source, target in re.findall(r"(\d+),(\d+)", pairs)}


def _mesh_group(described: str) -> list[int]:
    """Return the first group of replica groups that are written as axes of a mesh.

    An example is `['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b':(1)2}`, where a pair after an axis takes a part of it.
    """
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
    """Return the device ids that a text such as `[4,2]T(1,0)` stands for."""
    dims, _, order = text.partition("T")
    shape = _numbers(dims)
    return np.arange(math.prod(shape)).reshape(shape).transpose(_numbers(order) or None).ravel()


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
