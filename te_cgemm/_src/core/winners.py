"""The file in which `te-cgemm bench --save` records the fastest backends. `auto` follows it via TE_CGEMM_WINNERS."""

import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from te_cgemm._src.config import files
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core.choice import PASSES, Choice, choice_from_json
from te_cgemm._src.core.registry import all_ops, backend_names

FORMAT = 2  # Format 1 had no "tunings", and is read as it is.
MOST_BYTES = 1 << 26
Entry = dict[str, Any]


def lookup(key: str) -> Choice | None:
    """Return the saved choice for exactly this device, mesh, dtype and shapes."""
    if not (path := Variable.WINNERS.read()):
        return None
    call = json.loads(key)
    for entry in _entries_at_start(path):
        if entry["call"] == call:
            return choice_from_json(entry)
    return None


def digest() -> str:
    """Return a hash of the saved winners, by which the ranks confirm that they will choose alike."""
    if not (path := Variable.WINNERS.read()):
        return ""
    text = json.dumps(_entries_at_start(path), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def read(path: Path) -> list[Entry]:
    """Return the entries in the file at `path`. A missing or damaged file is a `UsageError`."""
    remedy = f"Make it again with `te-cgemm bench --save`, or unset {Variable.WINNERS}."
    try:
        data = files.read_bytes(path, MOST_BYTES)
        if data is None:
            raise ValueError(f"the file is larger than {MOST_BYTES >> 20} MiB")
        document = json.loads(data)
    except OSError as error:
        raise UsageError(f"Cannot read the saved winners {path}: {error.strerror}. {remedy}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The saved winners {path} are damaged: {error}. {remedy}") from None
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(f"The saved winners {path} have format {version}, from a later release. Upgrade te_cgemm.")
    if version not in (1, FORMAT) or not isinstance(document.get("winners"), list):
        raise UsageError(f"{path} is not a file of saved winners, or is damaged. {remedy}")
    for number, entry in enumerate(document["winners"], 1):
        try:
            _require_sound(entry)
        except (AttributeError, TypeError, KeyError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UsageError(f"The saved winners {path} are damaged in entry {number}: {cause}. {remedy}") from None
    return list(document["winners"])


def save(path: Path, new: Iterable[Entry]) -> None:
    """Add the entries `new` to the file at `path`, atomically.

    The entries of other calls are kept, even if another process saves at the same time.
    """
    path = path.resolve()
    new = list(new)
    with files.locked(path), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        old = read(path) if path.exists() else []
        latest = {json.dumps(entry["call"], sort_keys=True): entry for entry in (*old, *new)}
        draft = Path(folder, path.name)
        with open(draft, "w", encoding="utf-8") as stream:
            json.dump({"format": FORMAT, "winners": list(latest.values())}, stream, indent=1)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, path)


@functools.cache
def _entries_at_start(path: str) -> list[Entry]:
    """Read the file only once, so that replacing it during a job cannot make its ranks disagree."""
    return read(Path(path))


def _require_sound(entry: Any) -> None:
    choice = choice_from_json(entry)
    products = entry["call"]["products"]
    if len(choice) != len(products) or any(len(pair) != len(PASSES) for pair in choice):
        raise ValueError("it must name a forward and a backward backend for each product")
    for product, pair in zip(products, choice, strict=True):
        # An entry whose key belongs to no op matches no call, so it only has to name backends that exist.
        op = next((op for op in all_ops() if product.get("op") in op.key_names), None)
        for name, tuning in pair:
            if name not in (op.backends if op else backend_names()):
                raise ValueError(f"there is no backend {name!r}")
            if op and tuning:
                op.require_tuning(name, tuning)
