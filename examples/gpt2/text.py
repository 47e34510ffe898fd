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
    """UTF-8, or UTF-16 with a byte-order mark. Line ends become newlines."""
    try:
        with path.open("rb") as raw:
            if path.stat().st_size > _MOST_BYTES or len(data := raw.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise UsageError(f"{path} is larger than 1 GiB. Give a part of it.")
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(io.BytesIO(data), "utf-16" if is_wide else "utf-8-sig").read()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give a text file.") from None
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
    if "\0" in text or not text.strip():
        raise UsageError(f"{path} is {'not text' if text.strip() else 'empty'}. Give a file of UTF-8 text.")
    return text


def from_rank_0(tokens: np.ndarray | None) -> np.ndarray:
    """Only one rank reads the text, because ranks that read one pipe would each get a part of it."""
    count = int(broadcast_one_to_all(0 if tokens is None else len(tokens)))
    return np.asarray(broadcast_one_to_all(np.zeros(count, np.int32) if tokens is None else tokens))


def windows(tokens: np.ndarray, batch: int, length: int, steps: range) -> Iterator[dict[str, np.ndarray]]:
    """A step's batch depends on its number alone, so a resumed run sees what the first would have."""
    for step in steps:
        starts = np.random.default_rng(step).integers(len(tokens) - length, size=batch)
        rows = tokens[starts[:, None] + np.arange(length + 1)]
        yield {"tokens": rows[:, :-1], "targets": rows[:, 1:]}
