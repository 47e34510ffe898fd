"""From a text file to batches of tokens."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all

from te_cgemm.errors import UsageError

_MOST_BYTES = 1 << 30


def read_text(path: Path) -> str:
    """Return the text of a file in UTF-8, or in UTF-16 with a byte-order mark. Line ends become newlines."""
    try:
        with path.open("rb") as raw:
            # A pipe has no size, so the read is bounded too.
            data = raw.read(_MOST_BYTES + 1) if path.stat().st_size <= _MOST_BYTES else None
        if data is None or len(data) > _MOST_BYTES:
            raise UsageError(f"{path} is larger than 1 GiB. Give a part of it.")
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(io.BytesIO(data), "utf-16" if is_utf16 else "utf-8-sig").read()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give a text file.") from None
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
    if "\0" in text or not text.strip():
        raise UsageError(f"{path} is {'not text' if text.strip() else 'empty'}. Give a file of UTF-8 text.")
    return text


def from_rank_0(tokens: np.ndarray | None) -> np.ndarray:
    """Broadcast the tokens. Only rank 0 reads the text, because ranks that read one pipe would each get a part."""
    count = int(broadcast_one_to_all(0 if tokens is None else len(tokens)))
    return np.asarray(broadcast_one_to_all(np.zeros(count, np.int32) if tokens is None else tokens))


def windows(tokens: np.ndarray, batch: int, length: int, steps: range) -> Iterator[dict[str, np.ndarray]]:
    """Yield each step's batch. It depends on the step's number alone, so a resumed run sees the same batches."""
    for step in steps:
        starts = np.random.default_rng(step).integers(len(tokens) - length, size=batch)
        rows = tokens[starts[:, None] + np.arange(length + 1)]
        yield {"tokens": rows[:, :-1], "targets": rows[:, 1:]}
