"""GPT-2's published weights, arranged as the parameters of `te_cgemm.models.gpt.Gpt`."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from te_cgemm.errors import UsageError
from te_cgemm.models.gpt import EPSILON, padded_vocabulary
from te_cgemm.models.shapes import Shapes

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
_EXPECTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": EPSILON,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@contextlib.contextmanager
def reading(path: Path, remedy: str = "Download the model again") -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Orbax, safetensors and tokenizers raise many kinds, a bare Exception among them.
        raise UsageError(f"Cannot read {path}: {ascii(error)[:300]}. {remedy}.") from None


def find(model: str) -> Path:
    """Return the folder itself, or the local copy of a model on the Hugging Face hub."""
    try:
        folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=FILES))
    except (OSError, ValueError) as error:
        raise UsageError(f"--model {model} is neither a folder nor a model that the hub will give: {error}") from None
    if absent := [name for name in FILES if not (folder / name).exists()]:
        raise UsageError(f"--model {model} lacks {', '.join(absent)}. Give a GPT-2 such as distilbert/distilgpt2.")
    return folder


def tokenize(folder: Path, text: str) -> np.ndarray:
    path = folder / "tokenizer.json"
    with reading(path):
        tokenizer = Tokenizer.from_file(str(path))
    return np.array(tokenizer.compile().encode(text).ids, np.int32)


def load_shapes(folder: Path, batch: int) -> Shapes:
    config = json.loads((folder / "config.json").read_bytes())
    for name, value in _EXPECTED.items():
        if config.get(name, value) != value:
            raise UsageError(f"{folder} has {name}={config[name]!r}. Give a GPT-2 with {value!r}.")
    hidden = config["n_embd"]
    heads = config["n_head"]
    ffn = config.get("n_inner") or 4 * hidden
    return Shapes(
        hidden,
        ffn,
        batch,
        sequence=config["n_positions"],
        layers=config["n_layer"],
        heads=heads,
        kv_heads=heads,
        vocabulary=config["vocab_size"],
    )


def load_params(folder: Path, shapes: Shapes) -> dict[str, Any]:
    stored = load_file(folder / "model.safetensors")
    weights = {name.removeprefix("transformer."): np.asarray(array, np.float32) for name, array in stored.items()}

    def stacked(name: str) -> np.ndarray:
        return np.stack([weights[f"h.{layer}.{name}"] for layer in range(shapes.layers)])

    def by_head(qkv: np.ndarray) -> np.ndarray:
        return qkv.reshape(*qkv.shape[:-1], 3, shapes.heads, shapes.head_size).swapaxes(-3, -2)

    return {
        "embedding": np.pad(weights["wte.weight"], [(0, padded_vocabulary(shapes) - shapes.vocabulary), (0, 0)]),
        "positions": weights["wpe.weight"],
        "scale": weights["ln_f.weight"],
        "ln_bias": weights["ln_f.bias"],
        "blocks": {
            "qkv": {
                "scale": stacked("ln_1.weight"),
                "ln_bias": stacked("ln_1.bias"),
                "kernel": by_head(stacked("attn.c_attn.weight")),
                "bias": by_head(stacked("attn.c_attn.bias")),
            },
            "out": {
                "kernel": stacked("attn.c_proj.weight").reshape(shapes.layers, shapes.heads, shapes.head_size, -1),
                "bias": stacked("attn.c_proj.bias"),
            },
            "mlp": {
                "scale": stacked("ln_2.weight"),
                "ln_bias": stacked("ln_2.bias"),
                "wi_kernel": stacked("mlp.c_fc.weight")[:, :, None],
                "wi_bias": stacked("mlp.c_fc.bias")[:, None],
                "wo_kernel": stacked("mlp.c_proj.weight"),
                "wo_bias": stacked("mlp.c_proj.bias"),
            },
        },
    }
