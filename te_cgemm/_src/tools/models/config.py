"""A model's shapes from its Hugging Face `config.json`. This imports no JAX."""

import json
from pathlib import Path
from typing import Any

from te_cgemm._src.config import files
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core.workload.shapes import Shapes

# The known types, all dense decoders with a gated MLP, and the head size of those that do not derive theirs.
_HEAD_SIZES = {"llama": 0, "mistral": 0, "qwen2": 0, "qwen3": 128, "gemma": 256, "gemma2": 256, "gemma3_text": 256}
_MOST_BYTES = 1 << 20
_LARGEST_SIZE = 1 << 30
_LONGEST_SEQUENCE = 8192
_BY_HAND = "give the sizes by hand, with --hidden-in, --hidden-out and the other flags under Sizes"


def read_config(path: Path) -> Shapes:
    """Return the model's shapes, with a batch of one sequence that is as long as the model allows, up to 8192."""
    if path.is_dir():
        path = path / "config.json"
    config = _read(path)
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    model_type = str(config.get("model_type") or "")
    if model_type not in _HEAD_SIZES:
        found = f"describes a model of the type {model_type!r:.60}" if model_type else "has no model_type"
        known = ", ".join(_HEAD_SIZES)
        raise UsageError(f"--config {path} {found}. The known types are {known}. For others, {_BY_HAND}.")

    def size(key: str, default: int | None = None) -> int:
        value: Any = default if config.get(key) is None else config[key]
        if type(value) not in (int, float) or not 0 < value <= _LARGEST_SIZE or value % 1:
            found = f"has no {key}" if value is None else f"has a {key} of {value!r:.60}"
            raise UsageError(f"--config {path} {found}. Set it to a whole number from 1 to 2**30, or {_BY_HAND}.")
        return int(value)

    hidden = size("hidden_size")
    heads = size("num_attention_heads")
    # The other types have defaults of their own.
    kv_heads = size("num_key_value_heads", heads if model_type == "llama" else None)
    if heads % kv_heads:
        raise UsageError(
            f"--config {path} has {heads} heads and {kv_heads} KV heads. Set a number that divides {heads}."
        )
    head_size = size("head_dim", _HEAD_SIZES[model_type] or hidden // heads)
    return Shapes(
        hidden,
        size("intermediate_size"),
        batch=1,
        sequence=min(size("max_position_embeddings", _LONGEST_SEQUENCE), _LONGEST_SEQUENCE),
        layers=size("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        vocabulary=size("vocab_size"),
        gated=True,
        given_head_size=None if head_size * heads == hidden else head_size,
    )


def _read(path: Path) -> dict[str, Any]:
    remedy = "Give the config.json that lies beside the model's weights."
    try:
        data = files.read_bytes(path, _MOST_BYTES)
        config = None if data is None else json.loads(data)
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}. {remedy}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--config {path} is not JSON: {error}. {remedy}") from None
    if not isinstance(config, dict):
        fault = "is larger than 1 MiB" if data is None else "holds no JSON object"
        raise UsageError(f"--config {path} {fault}. {remedy}")
    return config
