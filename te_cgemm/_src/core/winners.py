"""The file in which `tune` and `bench` record the fastest backends. `auto` follows it via TE_CGEMM_WINNERS."""

import functools
import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import te_cgemm
from te_cgemm._src.config import files
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core.choice import AUTO, OFF, PASSES, Choice, choice_from_json, choice_to_json, names_in
from te_cgemm._src.core.registry import all_ops, backend_names

FORMAT = 3  # The earlier ones only lack some fields and values, and are read as they are.
MOST_BYTES = 1 << 26
Entry = dict[str, Any]
_AGAIN = "Run te_cgemm.tune on this step, and save its result."


def lookup(key: str) -> Choice | None:
    """Return the saved choice for exactly this device, mesh, dtype and shapes."""
    path = Variable.WINNERS.read()
    return _followed(path).lookup(json.loads(key)) if path else None


def entry_for(key: str, choice: Choice, **details: Any) -> Entry:
    """Return what is saved of a choice that was measured in this process. `details` are only for people to read."""
    return {"call": json.loads(key), **choice_to_json(choice), **details, "versions": versions()}


def versions() -> dict[str, str]:
    return {"te_cgemm": te_cgemm.__version__, "jax": metadata.version("jax")}


def digest() -> str:
    """Return a hash of the saved winners, by which the ranks confirm that they will choose alike."""
    if not (path := Variable.WINNERS.read()):
        return ""
    text = json.dumps(_followed(path).entries, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def read(path: Path) -> list[Entry]:
    """Return the entries in the file at `path`. A missing or damaged file is a `UsageError`."""
    remedy = f"Make it again with te_cgemm.tune or `te-cgemm bench --save`, or unset {Variable.WINNERS}."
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
    if version not in range(1, FORMAT + 1) or not isinstance(document.get("winners"), list):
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


class _Followed:
    """The file that this process follows. It warns once if the file does not suit the calls that it is asked about."""

    def __init__(self, path: str) -> None:
        self.entries = read(Path(path))
        self._path = path
        self._has_matched = False
        self._said: set[str] = set()

    def lookup(self, call: dict[str, Any]) -> Choice | None:
        entry = next((entry for entry in self.entries if entry["call"] == call), None)
        if entry is None:
            if not self._has_matched:
                self._say_once("miss", self._why_none_matches(call))
            return None
        self._has_matched = True
        if entry.get("versions") != versions():
            then = _listed(entry.get("versions", {})) or "an earlier release"
            self._say_once("version", f"are followed, but were measured with {then}, not {_listed(versions())}")
        return choice_from_json(entry)

    def _why_none_matches(self, call: dict[str, Any]) -> str:
        devices = sorted({str(entry["call"].get("device")) for entry in self.entries})
        if devices and call["device"] not in devices:
            return f"are not used, because they were measured on {' and '.join(devices)}, not on {call['device']}"
        return f"match no call so far, so `auto` chooses by itself. The first call is {json.dumps(call)}"

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(f"The saved winners {self._path} {text}. {_AGAIN}", stacklevel=2)


# A file is read only once, so that replacing it during a job cannot make its ranks disagree.
_followed = functools.cache(_Followed)


def _listed(versions: dict[str, str]) -> str:
    return " and ".join(f"{name} {version}" for name, version in versions.items())


def _require_sound(entry: Any) -> None:
    choice = choice_from_json(entry)
    products = entry["call"]["products"]
    if len(choice) != len(products) or any(len(pair) != len(PASSES) for pair in choice):
        raise ValueError("it must name a forward and a backward backend for each product")
    if not isinstance(entry.get("versions", {}), dict):
        raise ValueError("its versions must be an object")
    if names_in(choice) in ([AUTO], [OFF]):
        return
    for product, pair in zip(products, choice, strict=True):
        # An entry whose key belongs to no op matches no call, so it only has to name backends that exist.
        op = next((op for op in all_ops() if product.get("op") in op.key_names), None)
        for name, tuning in pair:
            if name not in (op.backends if op else backend_names()):
                raise ValueError(f"there is no backend {name!r}")
            if op and tuning:
                op.require_tuning(name, tuning)
