"""The models that are measured: real ones, and large checkpoints of random codes in each producer's layout."""

import contextlib
import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import hf2gguf
from benchmarks.measure import WORK

Parts = dict[str, np.ndarray]
_RANDOM = np.random.default_rng(0)
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt")


def smol(size: str = "1.7B") -> Path:
    """SmolLM2 of that size, or for "MoE" a small mixture of experts."""
    repo = "ibm-granite/granite-3.1-1b-a400m-instruct" if size == "MoE" else f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    paths = [huggingface_hub.hf_hub_download(repo, name) for name in ("model.safetensors", "config.json", *_TOKENIZER)]
    return Path(paths[0]).parent


def smol_vlm() -> Path:
    names = ("model.safetensors", "config.json", "preprocessor_config.json", "processor_config.json")
    paths = [huggingface_hub.hf_hub_download("HuggingFaceTB/SmolVLM-256M-Instruct", name) for name in names]
    return Path(paths[0]).parent


def smol_bf16(size: str = "1.7B") -> Path:
    path = WORK / f"smol-{size}-bf16.gguf"
    if not path.exists():
        hf2gguf.convert(smol(size), path)
    return path


def codes(dtype: Any, *shape: int) -> np.ndarray:
    return np.frombuffer(_RANDOM.bytes(math.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)


def floats(dtype: Any, *shape: int, size: float = 0.01) -> np.ndarray:
    return np.asarray((_RANDOM.random(shape, np.float32) + 0.5) * size).astype(dtype)


def bf16(outputs: int, inputs: int) -> Parts:
    return {"weight": (_RANDOM.standard_normal((outputs, inputs), np.float32) * 0.02).astype(ml_dtypes.bfloat16)}


def nvfp4(outputs: int, inputs: int) -> Parts:
    return {
        "weight": codes(np.uint8, outputs, inputs // 2),
        "weight_scale": floats(ml_dtypes.float8_e4m3fn, outputs, inputs // 16, size=200),
        "weight_scale_2": floats(np.float32),
        "input_scale": floats(np.float32),
    }


NVFP4_CONFIG = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}


@contextlib.contextmanager
def synthetic(
    linear: Callable[[int, int], Parts],
    quantization: dict[str, Any] | None,
    layers: int,
    hidden: int = 4096,
    within: Path = WORK,
    base: Path | None = None,
    **changes: Any,
) -> Iterator[Path]:
    """A Llama with the tokenizer of `base` or SmolLM2, and one shard to a layer, of 218 million weights by default."""
    folder, base, width = within / "synthetic", base or smol("135M"), hidden * 7 // 2
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name in (name for name in _TOKENIZER if (base / name).exists()):
        shutil.copyfile(base / name, folder / name)
    config = json.loads((base / "config.json").read_text()) | {
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": hidden // 512,
        **changes,
    }
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": quantization} if quantization else {}))
    )
    shapes = {
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"},
        **{f"self_attn.{name}_proj": (hidden // 4, hidden) for name in "kv"},
        **{f"mlp.{name}_proj": (width, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, width),
    }
    norm = floats(ml_dtypes.bfloat16, hidden, size=1)
    layer = {f"{module}.{part}": it for module, shape in shapes.items() for part, it in linear(*shape).items()}
    layer |= {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
    shards = [{f"model.layers.{index}.{name}": it for name, it in layer.items()} for index in range(layers)]
    shards.append(
        {"model.embed_tokens.weight": bf16(config["vocab_size"], hidden)["weight"], "model.norm.weight": norm}
    )
    if not config["tie_word_embeddings"]:
        shards.append({"lm_head.weight": shards[-1]["model.embed_tokens.weight"]})
    places = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / file)
        places |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    try:
        yield folder
    finally:
        shutil.rmtree(folder)
