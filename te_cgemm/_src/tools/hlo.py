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
        if width:
            return int(width[0])
        return 8 if self.dtype == "pred" else 0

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
        """The names of the computations that it calls."""
        return [name for names in _CALLS.findall(self.attributes) for name in re.findall(r"[\w.$-]+", names)]

    @property
    def collective(self) -> str:
        """The kind of collective that it is or starts, or ""."""
        found = _COLLECTIVE.fullmatch(self.opcode)
        return found[1] if found else ""

    @property
    def op_name(self) -> str:
        return self._string("op_name")

    @property
    def target(self) -> str:
        return self._string("custom_call_target")

    def _string(self, key: str) -> str:
        """Return a quoted attribute. XLA writes its UTF-8 with C's escapes."""
        text = self.find(rf'{key}="((?:[^"\\]|\\.)*+)"')
        if "\\" in text:
            text = _ESCAPES.sub(lambda found: codecs.escape_decode(found[0])[0].decode(errors="replace"), text)
        return files.printable(text)

    def find(self, pattern: str) -> str:
        """Return the first group of `pattern` in the attributes, or "" if it does not match."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


Computation = dict[str, Instruction]


@dataclass(frozen=True)
class Module:
    computations: dict[str, Computation]
    entry: str
    partitions: int

    def instructions(self) -> list[Instruction]:
        return [instruction for body in self.computations.values() for instruction in body.values()]


def read_dump(path: Path) -> Module:
    try:
        data = files.read_bytes(path, MAX_DUMP_BYTES)
        if data is None:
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
    """Return the module in a scheduled program's text. An error names the text as `source`."""
    numbered = ((number, line.rstrip()) for number, line in enumerate(lines, 1) if line.strip())
    _, header = next(numbered, (0, ""))
    if not header.startswith("HloModule "):
        raise UsageError(f"{source} is not HLO: it does not start with HloModule. {_REMEDY}")
    if "is_scheduled=true" not in header:
        raise UsageError(f"{source} has no schedule, so it is from before optimization. {_REMEDY}")
    computations: dict[str, Computation] = {}
    current: Computation | None = None
    name = ""
    entry = ""
    for number, line in numbered:
        if current is None:
            if line.lstrip("\ufeff").startswith("HloModule ") or (entry and line.startswith("ENTRY ")):
                raise UsageError(f"{source} has a second module at line {number}. Give one dump at a time.")
            opening = _COMPUTATION.match(line) if line.endswith("{") else None
            if opening:
                is_entry, name = opening.groups()
                current = {}
                if is_entry:
                    entry = name
        elif line[0] == "}" and current:
            computations[name] = current
            current = None
        else:
            instruction = _parse_instruction(line)
            if instruction is None or not _is_resolved(instruction, current, computations):
                raise UsageError(f"{source} is damaged or cut short at line {number}: {line.strip()[:60]!r}. {_REMEDY}")
            current[instruction.name] = instruction
    if current is not None or not entry:
        raise UsageError(f"{source} is cut short: its ENTRY computation does not end. {_REMEDY}")
    counts = re.findall(r"\b(?:num_partitions|replica_count)=(\d{1,7})\b", header)
    return Module(computations, entry, math.prod(map(int, counts)))


def _is_resolved(instruction: Instruction, scope: Computation, computations: dict[str, Computation]) -> bool:
    """Return whether all that the instruction refers to has been defined before it."""
    has_operands = all(name in scope for name in instruction.operands)
    return has_operands and all(name in computations for name in instruction.called)


def _parse_instruction(line: str) -> Instruction | None:
    """Parse `name = type opcode(operands), attributes`, or return None if the line has another form."""
    head = _INSTRUCTION.match(line)
    if not head:
        return None
    type_start = head.end()
    is_tuple = line.startswith("(", type_start)
    type_end = _after_closing(line, type_start) if is_tuple else line.find(" ", type_start)
    call = _OPCODE.match(line, type_end) if type_end >= 0 else None
    if not call:
        return None
    operands_end = _after_closing(line, call.end() - 1)
    if operands_end < 0:
        return None
    shapes = tuple(
        Shape(dtype, tuple(map(int, re.findall(r"\d+", dims))))
        for dtype, dims in _ARRAY.findall(line, type_start, type_end)
    )
    opcode = call[1]
    inside = "" if opcode in ("constant", "parameter") else line[call.end() : operands_end - 1]
    operands = re.findall(r"%([\w.$-]+)", inside) if "%" in inside else re.findall(r"([\w.$-]+)(?:, |$)", inside)
    return Instruction(head[1], opcode, shapes, tuple(operands), line[operands_end:])


def _after_closing(line: str, opening: int) -> int:
    """Return the index after the parenthesis that closes the one at `opening`, or -1."""
    depth = 0
    for found in _PARENTHESIS.finditer(line, opening):
        depth += 1 if found[0] == "(" else -1
        if depth == 0:
            return found.end()
    return -1
