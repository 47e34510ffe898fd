"""The one reader of optimized HLO, for `explain` and `check`. It reads each line once, and keeps attributes as text."""

import codecs
import io
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from te_cgemm._src.config import files
from te_cgemm._src.config.errors import UsageError

MAX_DUMP_BYTES = 1 << 30
_REMEDY = (
    "Give the *after_optimizations.txt file that XLA_FLAGS=--xla_dump_to=DIR writes, or a compiled step's as_text()."
)
_COLLECTIVE = re.compile(r"(all-(?:gather|reduce|to-all)|reduce-scatter|collective-(?:permute|broadcast))(?:-start)?")
_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.$-]+) ")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.$-]+) = ")
_OPCODE = re.compile(r" ([a-z][\w-]*)\(")
_ARRAY = re.compile(r"\b([a-z]\w{0,20})\[([\d,<=]*)\]")
_PARENTHESIS = re.compile(r"[()]")
_ESCAPES = re.compile(r"""(?:\\(?:[0-3][0-7]{2}|["'\\nrt]))++""")
_CALLS = re.compile(r"\b(?:calls|body|to_apply|\w+_computations?)=(\{[^{}]*\}|%?[\w.$-]+)")


@dataclass(frozen=True, slots=True)
class Shape:
    dtype: str
    dims: tuple[int, ...]

    @property
    def bits(self) -> int:
        width = re.search(r"\d+", self.dtype)
        return int(width[0]) if width else 8 * (self.dtype == "pred")

    @property
    def bytes(self) -> int:
        return math.prod(self.dims) * self.bits // 8


@dataclass(frozen=True, slots=True)
class Instruction:
    name: str
    opcode: str
    shapes: tuple[Shape, ...]
    operands: tuple[str, ...]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(shape.bytes for shape in self.shapes)

    @property
    def called(self) -> list[str]:
        return [name for names in _CALLS.findall(self.attributes) for name in re.findall(r"[\w.$-]+", names)]

    @property
    def collective(self) -> str:
        """The kind of collective that it is or starts, or nothing."""
        return found[1] if (found := _COLLECTIVE.fullmatch(self.opcode)) else ""

    @property
    def op_name(self) -> str:
        return self._string("op_name")

    @property
    def target(self) -> str:
        return self._string("custom_call_target")

    def _string(self, key: str) -> str:
        """XLA writes its UTF-8 with C's escapes."""
        text = self.find(rf'{key}="((?:[^"\\]|\\.)*+)"')
        if "\\" in text:
            text = _ESCAPES.sub(lambda found: codecs.escape_decode(found[0])[0].decode(errors="replace"), text)
        return files.printable(text)

    def find(self, pattern: str) -> str:
        """The first group of `pattern` in the attributes, or nothing."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


Computation = dict[str, Instruction]


@dataclass(frozen=True)
class Module:
    computations: dict[str, Computation]
    entry: str
    partitions: int

    def instructions(self) -> list[Instruction]:
        return [each for body in self.computations.values() for each in body.values()]


def read_dump(path: Path) -> Module:
    try:
        if (data := files.read_bytes(path, MAX_DUMP_BYTES)) is None:
            raise UsageError(
                f"{path} is larger than {MAX_DUMP_BYTES >> 20} MiB. Dump a step with fewer layers, or scan them."
            )
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        return parse(io.TextIOWrapper(io.BytesIO(data), encoding), str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not text. {_REMEDY}") from None


def parse(lines: Iterable[str], source: str = "The program") -> Module:
    numbered = ((number, line.rstrip()) for number, line in enumerate(lines, 1) if line.strip())
    _, header = next(numbered, (0, ""))
    if not header.startswith("HloModule "):
        raise UsageError(f"{source} is not HLO: it does not start with HloModule. {_REMEDY}")
    if "is_scheduled=true" not in header:
        raise UsageError(f"{source} has no schedule, so it is from before optimization. {_REMEDY}")
    computations: dict[str, Computation] = {}
    current: Computation | None = None
    entry = name = ""
    for number, line in numbered:
        if current is None:
            if line.lstrip("\ufeff").startswith("HloModule ") or (entry and line.startswith("ENTRY ")):
                raise UsageError(f"{source} has a second module at line {number}. Give one dump at a time.")
            if line.endswith("{") and (found := _COMPUTATION.match(line)):
                name, current = found[2], {}
                entry = name if found[1] else entry
        elif line[0] == "}" and current:
            computations[name], current = current, None
        elif (instruction := _instruction(line)) and _is_resolved(instruction, current, computations):
            current[instruction.name] = instruction
        else:
            raise UsageError(f"{source} is damaged or cut short at line {number}: {line.strip()[:60]!r}. {_REMEDY}")
    if current is not None or not entry:
        raise UsageError(f"{source} is cut short: its ENTRY computation does not end. {_REMEDY}")
    counts = re.findall(r"\b(?:num_partitions|replica_count)=(\d{1,7})\b", header)
    return Module(computations, entry, math.prod(map(int, counts)))


def _is_resolved(instruction: Instruction, scope: Computation, computations: dict[str, Computation]) -> bool:
    return all(name in scope for name in instruction.operands) and all(
        name in computations for name in instruction.called
    )


def _instruction(line: str) -> Instruction | None:
    if not (head := _INSTRUCTION.match(line)):
        return None
    type_end = _closing(line, head.end()) if line.startswith("(", head.end()) else line.find(" ", head.end())
    if type_end < 0 or not (opcode := _OPCODE.match(line, type_end)):
        return None
    if (operands_end := _closing(line, opcode.end() - 1)) < 0:
        return None
    shapes = tuple(
        Shape(dtype, tuple(map(int, re.findall(r"\d+", dims))))
        for dtype, dims in _ARRAY.findall(line, head.end(), type_end)
    )
    inside = "" if opcode[1] in ("constant", "parameter") else line[opcode.end() : operands_end - 1]
    operands = re.findall(r"%([\w.$-]+)", inside) if "%" in inside else re.findall(r"([\w.$-]+)(?:, |$)", inside)
    return Instruction(head[1], opcode[1], shapes, tuple(operands), line[operands_end:])


def _closing(line: str, opening: int) -> int:
    """The index after the parenthesis that closes the one at `opening`, or -1."""
    depth = 0
    for found in _PARENTHESIS.finditer(line, opening):
        depth += 1 if found[0] == "(" else -1
        if depth == 0:
            return found.end()
    return -1
