"""transformers' model for a checkpoint, with no weights in it."""

import json
import math
from collections.abc import Callable
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

from gguf_tools.common.errors import Error

from ..mapping.in_transformers import InTransformers
from ..opening.mapped import SourceModel

_NOT_SETTINGS = ("model_type", "quantization_config", "compression_config", "auto_map", "dtype", "torch_dtype")
# Only the eager code has every feature, such as soft caps, and shows each expert's matmul.
_OPTIONS = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
_LARGER_THAN_ANY_BUFFER = 1 << 26  # values


class _LayerStack(nn.Module):
    """The layers of a multimodal model's text model, without its towers."""

    def __init__(self, stack: Any, hints: InTransformers) -> None:
        super().__init__()
        for name in hints.unused_modules:
            delattr(stack, name)
        self.hints = hints
        self.model = stack

    def forward(self, **inputs: Any) -> Any:
        for name, values in self.hints.stack_inputs(self.model.config).items():
            ids = inputs["input_ids"]
            inputs[name] = torch.from_numpy(values).to(ids.device).expand(len(ids), *values.shape[1:])
        return self.model(**inputs)


class _WithHead(_LayerStack):
    """Those layers, and a plain head."""

    def __init__(self, stack: Any, hints: InTransformers) -> None:
        super().__init__(stack, hints)
        self.lm_head = nn.Linear(stack.config.hidden_size, stack.config.vocab_size, bias=False)

    def get_output_embeddings(self) -> nn.Linear:
        return self.lm_head

    def forward(self, **inputs: Any) -> SimpleNamespace:
        logits = self.lm_head(super().forward(**inputs).last_hidden_state)
        return SimpleNamespace(logits=self.hints.finish_logits(logits, self.model.config))


class _NoLargeTensors(TorchFunctionMode):
    """A parameter's tensor is made before `_on_meta` sees it, and a stack of experts can be larger than the memory."""

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function in (torch.empty, torch.zeros) and arguments:
            shape = arguments if isinstance(arguments[0], int) else arguments[0]
            if math.prod(shape) >= _LARGER_THAN_ANY_BUFFER:
                options = options | {"device": "meta"}
        return function(*arguments, **options)


def empty_model(source: SourceModel) -> Any:
    """Build transformers' model from the checkpoint's config. Raises `Error` if transformers cannot.

    Parameters take no memory, while buffers such as RoPE's frequencies are computed as usual.
    """
    if obstacle := source.in_transformers.obstacle:
        raise Error(
            f"The {source.model_type} model {obstacle}, so it cannot be run one layer at a time. Convert it first; "
            "then gguf-verify takes that GGUF file as the source, and llama-imatrix makes a matrix of it."
        )
    if not source.in_transformers.exists:
        raise Error(
            f"transformers has no {source.model_type} model, and a checkpoint's own code is never run. Convert it "
            "first; then gguf-verify takes that GGUF file as the source, and llama-imatrix makes a matrix of it."
        )
    with nn.modules.module.register_module_parameter_registration_hook(_on_meta), _NoLargeTensors():
        try:
            return _built(source, config_of(source)).eval()
        except Exception as error:
            cause = " ".join(str(error).split()).rstrip(".")[:300] or repr(error)
            version = transformers.__version__
            raise Error(f"transformers {version} cannot build this model: {cause}. Upgrade it.") from error


def fuse_attention(model: nn.Module) -> None:
    """Take torch's fused attention in place of the eager code, where transformers computes the same with it."""
    parts: list[Any] = [it for it in model.modules() if isinstance(it, transformers.PreTrainedModel)]
    has_cap = any(getattr(part.config, "attn_logit_softcapping", None) for part in parts)
    if not has_cap and all(part._supports_sdpa and part._can_set_attn_implementation() for part in parts):
        parts[0].set_attn_implementation("sdpa")


def has_classifier(source: SourceModel) -> bool:
    """Whether transformers' model is a `...ForSequenceClassification`."""
    return source.scores is not None and not source.scores.tokens


def _built(source: SourceModel, config: Any) -> Any:
    hints = source.in_transformers
    auto: Any = transformers
    if has_classifier(source):
        return auto.AutoModelForSequenceClassification.from_config(config, **_OPTIONS)
    if hints.is_encoder_decoder:
        kind = auto.AutoModelForTextEncoding if source.is_encoder else auto.AutoModelForSeq2SeqLM
        return kind.from_config(config, **_OPTIONS)
    if hints.stack_class:
        stack = attrgetter(hints.stack_class)(transformers)._from_config(config, **_OPTIONS)
        return _LayerStack(stack, hints) if source.is_encoder else _WithHead(stack, hints)
    if source.is_encoder and not source.is_headless:
        encoder = auto.AutoModel.from_config(config, **_OPTIONS)
        encoder.pooler = None  # BERT's is for pretraining
        return encoder
    decoder = auto.AutoModelForCausalLM.from_config(config, **_OPTIONS)
    return stack_of(decoder) if source.is_headless else decoder


def stack_of(model: nn.Module) -> Any:
    """The model without its head. `base_model` would give the whole of a Llama 4."""
    return next(child for child in model.children() if isinstance(child, transformers.PreTrainedModel))


def config_of(source: SourceModel) -> Any:
    """transformers' config for a checkpoint."""
    given = {key: value for key, value in source.config.items() if key not in _NOT_SETTINGS and not key.startswith("_")}
    settings = json.loads(json.dumps(given), object_hook=_restore_float)
    if source.stated_type in transformers.CONFIG_MAPPING:  # only its own model shows whether --architecture is right
        return transformers.AutoConfig.for_model(source.stated_type, **settings)
    model_type = source.in_transformers.model_type or source.model_type
    return transformers.AutoConfig.for_model(model_type, **source.in_transformers.adapt_config(settings))


def _restore_float(value: dict[str, Any]) -> Any:
    """transformers saves infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if "__float__" in value else value


def _on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    return nn.Parameter(parameter.to("meta"), requires_grad=False)
