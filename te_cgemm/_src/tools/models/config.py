"""A model's shapes from its Hugging Face `config.json`. This imports no JAX."""

import json
from pathlib import Path
from typing import Any, NoReturn

from te_cgemm._src.config import files
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core.workload.shapes import Router, Shapes

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
    "tie_word_embeddings",
)
# The known types, with the defaults of their classes in `transformers`, which a file may leave out. None is derived.
_DEFAULTS = {
    "llama": (4096, 11008, 32, 32, None, None, 32000, 2048, False),
    "mistral": (4096, 14336, 32, 32, 8, None, 32000, 131072, False),
    "qwen2": (4096, 22016, 32, 32, 32, None, 151936, 32768, False),
    "qwen3": (4096, 22016, 32, 32, 32, 128, 151936, 32768, False),
    "gemma": (3072, 24576, 28, 16, 16, 256, 256000, 8192, True),
    "gemma2": (2304, 9216, 26, 8, 4, 256, 256000, 8192, True),
    "gemma3_text": (2304, 9216, 26, 8, 4, 256, 262208, 131072, True),
    "mixtral": (4096, 14336, 32, 32, 8, None, 32000, 131072, False),
    "qwen3_moe": (2048, 6144, 24, 32, 4, None, 151936, 32768, False),
    "deepseek_v3": (7168, 18432, 61, 128, 128, None, 129280, 4096, False),
    "gpt_oss": (2880, 2880, 36, 64, 8, 64, 201088, 131072, False),
    "llama4_text": (5120, 8192, 48, 40, 8, 128, 202048, 131072, False),
}
_MIXTURES: dict[str, dict[str, Any]] = {
    "mixtral": {"experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "deepseek_v3": {
        "experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "score": "sigmoid",
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
    "gpt_oss": {"experts": 128, "num_experts_per_tok": 4},
    "llama4_text": {"experts": 16, "num_experts_per_tok": 1, "score": "sigmoid"},
}
_EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")
_TEXT_TYPES = {"gemma3": "gemma3_text", "llama4": "llama4_text"}  # Of the models that also see images.
_MOST_BYTES = 1 << 20
_LARGEST_SIZE = 1 << 30
_LONGEST_SEQUENCE = 8192
_LONGEST_WITH_EXPERTS = 4096  # Each device has a sequence of its own.
_BY_HAND = "give the sizes by hand, with --hidden-in, --hidden-out and the other flags under Sizes"


def read_config(path: Path) -> Shapes:
    """Return the model's shapes, with a batch of one sequence. In a mixture, `ffn` is the inner size of one expert."""
    if path.is_dir():
        path = path / "config.json"
    config = _read(path)
    model_type = str(config.get("model_type") or "")
    if model_type in _TEXT_TYPES or isinstance(config.get("text_config"), dict):
        text = config.get("text_config")
        tying = {key: value for key, value in config.items() if key == "tie_word_embeddings"}
        config = tying | (text if isinstance(text, dict) else {})
        model_type = str(config.get("model_type") or _TEXT_TYPES.get(model_type, model_type))
    if model_type not in _DEFAULTS:
        found = f"describes a model of the type {model_type!r:.60}" if model_type else "has no model_type"
        known = ", ".join(_DEFAULTS)
        raise UsageError(f"--config {path} {found}. The known types are {known}. For others, {_BY_HAND}.")
    mixture = _MIXTURES.get(model_type, {})
    values: dict[str, Any] = dict(zip(_KEYS, _DEFAULTS[model_type], strict=True)) | mixture | config

    def refuse(key: str, remedy: str) -> NoReturn:
        raise UsageError(f"--config {path} has a {key} of {values.get(key)!r:.60}. Set it to {remedy}, or {_BY_HAND}.")

    def size(key: str, derived: int | None = None) -> int:
        value: Any = derived if values.get(key) is None else values[key]
        if type(value) not in (int, float) or not 0 < value <= _LARGEST_SIZE or value % 1:
            refuse(key, "a whole number from 1 to 2**30")
        return int(value)

    hidden = size("hidden_size")
    heads = size("num_attention_heads")
    kv_heads = size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise UsageError(
            f"--config {path} has {heads} heads and {kv_heads} KV heads. Set a number that divides {heads}."
        )
    if not isinstance(values["tie_word_embeddings"], bool):
        refuse("tie_word_embeddings", "true or false")
    router = Router()
    if mixture:
        experts = size(next((key for key in _EXPERTS_KEYS if key in config), "experts"))
        router = Router(experts, size("num_experts_per_tok"), mixture.get("score", "softmax"))
        if router.num_experts_per_tok > experts:
            refuse("num_experts_per_tok", f"at most the number of experts, {experts}")
    if "n_group" in mixture:
        scaling = values["routed_scaling_factor"]
        if type(scaling) not in (int, float) or not 0 < scaling <= _LARGEST_SIZE:
            refuse("routed_scaling_factor", "a positive number")
        router = router._replace(
            num_groups=size("n_group", 1), group_topk=size("topk_group", 1), scaling_factor=scaling
        )
    head_size = size("head_dim", max(1, hidden // heads))
    longest = _LONGEST_WITH_EXPERTS if mixture else _LONGEST_SEQUENCE
    return Shapes(
        hidden,
        size("moe_intermediate_size" if "moe_intermediate_size" in mixture else "intermediate_size"),
        batch=1,
        sequence=min(size("max_position_embeddings", longest), longest),
        layers=size("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        vocabulary=size("vocab_size"),
        gated=True,
        given_head_size=None if head_size * heads == hidden else head_size,
        router=router,
        tied=values["tie_word_embeddings"],
        rotary=True,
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
