"""How much arithmetic and memory traffic one instruction is."""

import math
import re
from collections import defaultdict

from te_cgemm._src.core.cost.work import ATTENTION, KernelCost
from te_cgemm._src.tools.hlo import Computation, Instruction, Module

_VIEWS = frozenset({"bitcast", "reshape", "tuple", "get-tuple-element"})
_NO_KERNEL = (_VIEWS - {"reshape"}) | {"parameter", "constant", "opt-barrier", "after-all", "add-dependency"}
_SLICES = frozenset({"slice", "dynamic-slice"})
# Their traffic sets their time. Any other kernel has no price, so that an op which XLA adds is not taken for cheap.
_STREAMING = frozenset(
    """abs acos acosh add and asin asinh atan2 atanh bitcast-convert broadcast cbrt ceil clamp compare complex
    concatenate convert copy copy-start cosh cosine count-leading-zeros divide dynamic-reshape dynamic-slice
    dynamic-update-slice erf exponential exponential-minus-one floor gather get-dimension-size imag iota is-finite log
    log-plus-one logistic map maximum minimum mulhi multiply negate not or pad popcnt power real reduce reduce-precision
    reduce-window remainder reshape reverse rng rng-bit-generator rng-get-and-update-state round-nearest-afz
    round-nearest-even rsqrt scatter select select-and-scatter set-dimension-size shift-left shift-right-arithmetic
    shift-right-logical sign sine sinh slice sqrt stochastic-convert subtract tan tanh transpose xor""".split()  # noqa: SIM905
)


def is_free(instruction: Instruction) -> bool:
    if instruction.opcode == "custom-call":
        return instruction.target in ("AllocateBuffer", "NopReturnToken")
    return instruction.opcode in _NO_KERNEL or instruction.opcode in ("partition-id", "replica-id")


def work_of(instruction: Instruction, scope: Computation, module: Module) -> KernelCost:
    operands = [scope[name] for name in instruction.operands]
    if instruction.opcode == "dot" or "__cublas" in instruction.target:
        return _gemm(instruction, operands)
    if instruction.opcode in ("fusion", "fusion-start", "async-start"):
        return _fusion(module.computations[instruction.called[0]], module)
    if instruction.opcode in _SLICES:
        return KernelCost(2 * instruction.bytes)
    if instruction.opcode == "dynamic-update-slice":
        return KernelCost(2 * operands[1].bytes)
    kind = instruction.target or instruction.opcode
    traffic = instruction.bytes + sum(operand.bytes for operand in operands)
    if "$fmha" in kind and (flops := _attention_flops(instruction, operands, backward="Backward" in kind)):
        return KernelCost(traffic, flops, operands[0].shapes[0].bits, kind=ATTENTION)
    return KernelCost(traffic, unpriced="" if instruction.opcode in _STREAMING else kind)


def _attention_flops(instruction: Instruction, operands: list[Instruction], backward: bool) -> int:
    """Of cuDNN's fused attention, which skips masked scores and computes the rest again in its backward pass."""
    scores = instruction.find(r'"intermediate_tensor_shape": ?\{[^{}]*"dimensions": ?\[([^]]*)')
    if not scores:
        return 0
    *rows, keys = map(int, re.findall(r"\d+", scores))
    seen = keys / 2 if "CAUSAL" in instruction.find(r'"mask_type": ?"(\w+)"') else keys
    window = int(instruction.find(r'"sliding_window_length": ?"?(\d+)') or 0)
    key_size, value_size = (operands[i].shapes[0].dims[-1] for i in (1, 2))
    depth = 3 * key_size + 2 * value_size if backward else key_size + value_size
    return int(2 * math.prod(rows) * min(seen, window or seen) * depth)


def _gemm(instruction: Instruction, operands: list[Instruction]) -> KernelCost:
    lhs, result = operands[0].shapes[0], instruction.shapes[0]  # A library call also returns its workspace.
    contracted = instruction.find(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^]}]*)')
    depth = math.prod(lhs.dims[int(dim)] for dim in re.findall(r"\d+", contracted))
    accumulates = instruction.find(r'"beta":([\d.]+)') not in ("", "0", "0.0")
    traffic = sum(operand.bytes for operand in operands[:2]) + result.bytes * (not accumulates)
    return KernelCost(traffic, 2 * depth * math.prod(result.dims), lhs.bits, 2 * result.bytes * accumulates, k=depth)


def _fusion(body: Computation, module: Module) -> KernelCost:
    """Intermediate values stay in registers. A slice reads only itself, and an update in place writes only itself."""
    inner = [
        work_of(each, body, module) for each in body.values() if each.opcode not in _STREAMING and not is_free(each)
    ]
    if len(inner) == 1 and all(each.opcode in ("parameter", "fusion") for each in body.values()):
        return inner[0]
    users: defaultdict[str, list[Instruction]] = defaultdict(list)
    for each in body.values():
        for name in each.operands:
            users[name].append(each)

    def read(value: Instruction) -> int:
        total = 0
        for user in users[value.name]:
            if user.opcode in _SLICES and user.operands[0] == value.name:
                total += user.bytes
            elif user.opcode in _VIEWS:
                total += read(user)
            elif user.opcode != "dynamic-update-slice" or user.operands[0] != value.name:
                return value.bytes
        return min(total, value.bytes) if users[value.name] else value.bytes

    def written(value: Instruction) -> int:
        if value.opcode in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in value.operands)
        return body[value.operands[1]].bytes if value.opcode == "dynamic-update-slice" else value.bytes

    traffic = sum(read(each) for each in body.values() if each.opcode == "parameter") + written(
        next(reversed(body.values()))
    )
    bits = max((each.operand_bits for each in inner if each.flops), default=16)
    unpriced = next((each.unpriced for each in inner if each.unpriced), "")
    k = max((each.k for each in inner), default=0)
    return KernelCost(traffic, sum(each.flops for each in inner), bits, unpriced=unpriced, k=k)
