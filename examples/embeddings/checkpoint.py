"""Fetching a BERT checkpoint, and turning texts into its tokens."""

import json
from pathlib import Path

import attrs
import huggingface_hub
import numpy as np
import safetensors.numpy
import tokenizers

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_FILES = ("config.json", "tokenizer.json", "model.safetensors")


@attrs.frozen
class Checkpoint:
    config: dict
    weights: dict[str, np.ndarray]
    tokenizer: tokenizers.Tokenizer


def tokenize(tokenizer, texts):
    # Unlike `encode`, this lets go of the GIL.
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]


class Unavailable(Exception):
    """The model's files can't be had."""


def fetch(model):
    """The folder with the model's files: `model` itself, or its download from Hugging Face."""
    folder = Path(model)
    try:
        if not folder.is_dir():
            for name in _FILES:
                folder = Path(huggingface_hub.hf_hub_download(model, name)).parent
    except Exception as error:  # It has many, with no common base.
        raise Unavailable(f"{model} is not a folder, and can't be fetched: {error}") from error
    if missing := [name for name in _FILES if not (folder / name).is_file()]:
        raise Unavailable(f"{folder} lacks {', '.join(missing)}.")
    return folder


def load(model=DEFAULT_MODEL):
    folder = fetch(model)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if (config.get("model_type"), config.get("hidden_act")) != ("bert", "gelu"):
        raise ValueError(f"{model} is not a BERT with GELU, like {DEFAULT_MODEL}.")
    weights = _arranged(folder / "model.safetensors", config)
    return Checkpoint(config, weights, load_tokenizer(folder))


def load_tokenizer(model):
    tokenizer = tokenizers.Tokenizer.from_file(str(fetch(model) / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _arranged(path, config):
    """The weights, with each matrix ready for `x @ matrix`, and constants folded in."""
    stored = safetensors.numpy.load_file(path)
    weights = {name.removeprefix("bert."): array for name, array in stored.items()}
    # There is only ever one sentence, so its type is a constant.
    kind = weights.pop("embeddings.token_type_embeddings.weight")[0]
    weights["embeddings.position_embeddings.weight"] += kind
    scale = (config["hidden_size"] // config["num_attention_heads"]) ** -0.5
    for layer in range(config["num_hidden_layers"]):
        for part in ("weight", "bias"):
            name = f"encoder.layer.{layer}.attention.self.{{}}.{part}".format
            query, key, value = (weights.pop(name(each)) for each in ("query", "key", "value"))
            weights[name("all")] = np.concatenate([query * scale, key, value])
    return {
        name: np.ascontiguousarray(array.T if name.startswith("encoder") else array, "float32")
        for name, array in weights.items()
        if name.startswith(("embeddings", "encoder")) and array.dtype.kind == "f"
    }
