"""transformers' model for a checkpoint, with no weights in it."""

import json
from typing import Any

import torch
import transformers
from torch import nn

from gguf_tools.common.errors import Error

from ..drafts.mapped import SourceModel

_SAME_LAYERS = {"kimi_k2": "deepseek_v3"}
_NOT_SETTINGS = ("model_type", "quantization_config", "compression_config", "auto_map", "dtype", "torch_dtype")
# Only the eager code has every feature, such as soft caps, and shows each expert's matmul.
_OPTIONS = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}


def empty_model(source: SourceModel) -> Any:
    """Build transformers' model from the checkpoint's config. Raises `Error` if transformers cannot.

    Parameters take no memory, while buffers such as RoPE's frequencies are computed as usual.
    """
    auto: Any = transformers.AutoModel if source.is_encoder else transformers.AutoModelForCausalLM
    options = _OPTIONS | ({"add_pooling_layer": False} if source.is_encoder else {})
    with nn.modules.module.register_module_parameter_registration_hook(_on_meta):
        try:
            return auto.from_config(_config_of(source), **options).eval()
        except Exception as error:
            cause = " ".join(str(error).split()).rstrip(".")[:300] or repr(error)
            version = transformers.__version__
            raise Error(f"transformers {version} cannot build this model: {cause}. Upgrade it.") from error


def _config_of(source: SourceModel) -> Any:
    given = {key: value for key, value in source.config.items() if key not in _NOT_SETTINGS and not key.startswith("_")}
    settings = json.loads(json.dumps(given), object_hook=_restore_float)
    model_type = _SAME_LAYERS.get(source.model_type, source.model_type)
    return transformers.AutoConfig.for_model(model_type, **settings)


def _restore_float(value: dict[str, Any]) -> Any:
    """transformers saves infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if "__float__" in value else value


def _on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    return nn.Parameter(parameter.to("meta"), requires_grad=False)
