"""Run a multimodal model's towers in transformers, without its text model.

transformers finds the weights by its own rules for the checkpoint's names, so it is a reference for our mapping.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from gguf_tools.common.arrays import Bytes, Floats
from gguf_tools.common.errors import Error, some

from ..checkpoint.folder import Folder
from ..checkpoint.names import canonical
from ..mapping.towers.probes import ImageProbe, Inputs, Probe
from ..mapping.towers.processor import FLAT_FILE, NESTED_FILE
from ..mapping.weights import Weights
from .parameters import Parameter

_NOT_SETTINGS = ("quantization_config", "compression_config", "auto_map")
_TEXT_MODULES = ("language_model", "text_model", "lm_head", "talker", "token2wav", "code2wav")
# What no embedding depends on, or transformers rightly fills in: Nemotron's timing of words, and parts of RADIO.
_NOT_NEEDED = re.compile(r"word_timestamp_|vision_model\.(summary_idxs|encoder\.layer\.\d+\.layer_scale)")


def load_towers(config: dict[str, Any], weights: Weights) -> Any:
    """transformers' model in float32, with the weights that were taken, and its text model left out.

    Raises `Error` if transformers has no such model, or needs a missing library or a weight that was not taken.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_foreign_keys(config)))
        try:
            settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except ValueError as error:
            raise Error(
                f"transformers {transformers.__version__} cannot build this model, and a checkpoint's own code is "
                "never run. Convert the projector first; then gguf-verify takes that GGUF file as the source."
            ) from error
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    loader = transformers.PreTrainedModel.from_pretrained.__func__  # some classes' own looks for more files
    kind = _without_text(model_class(settings), weights)
    try:
        model, loading = loader(kind, None, config=settings, state_dict=_state(weights), **options)
    except ImportError as error:  # Gemma 3n's tower is timm's
        raise Error(f"transformers cannot build this model's towers. {' '.join(str(error).split())}") from error
    left_out = set(weights.tensors) - set(weights.taken)  # such as layers after the last that the projector uses
    of_towers = [name for name in loading["missing_keys"] if set(name.split(".")).isdisjoint(_TEXT_MODULES)]
    missing = [name for name in of_towers if not (_is_among(name, left_out) or _NOT_NEEDED.search(name))]
    if missing:
        raise Error(
            f"transformers' model has {some(sorted(missing))}, which the checkpoint lacks. Try another version."
        )
    return model.eval()


def model_class(settings: Any) -> Any:
    """transformers' class for the whole of a multimodal model. Raises `Error` if it has none."""
    for auto in ("AutoModelForMultimodalLM", "AutoModelForSeq2SeqLM", "AutoModel"):
        classes = getattr(transformers, auto)._model_mapping
        if type(settings) in classes:
            return classes[type(settings)]
    raise Error(f"transformers {transformers.__version__} has no {settings.model_type} model. Upgrade it.")


def _without_foreign_keys(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if key not in _NOT_SETTINGS}
    return {key: _without_foreign_keys(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _without_text(kind: Any, weights: Weights) -> Any:
    """A subclass that drops the text model's weights while they take no memory. Some towers use its embedding."""

    def construct(self: Any, config: Any) -> None:
        kind.__init__(self, config)
        for name, module in list(self.named_modules()):
            if set(name.split(".")) & set(_TEXT_MODULES) and f"{canonical(name)}.weight" not in weights.taken:
                module._parameters = dict.fromkeys(module._parameters)
                module._is_hf_initialized = True
        self.all_tied_weights_keys = {}

    def tie_nothing(_self: Any, *_arguments: Any, **_options: Any) -> None:
        pass

    members = {"__init__": construct, "tie_weights": tie_nothing, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


def _state(weights: Weights) -> dict[str, torch.Tensor]:
    """The decoded weights, under the checkpoint's names."""
    stored_prefixes = {
        name.rpartition(".")[0]: tensor.name.rpartition(".")[0] for name, tensor in weights.tensors.items()
    }
    state = {}
    for name, taken in weights.taken.items():
        module, _, leaf = name.rpartition(".")
        stored = weights.tensors[name].name if name in weights.tensors else f"{stored_prefixes[module]}.{leaf}"
        values = Parameter((taken.source,), taken.source.shape, is_transposed=False).read().float()
        state[stored] = values.mT.contiguous() if taken.is_transposed else values
    return state


def _is_among(name: str, stored: set[str]) -> bool:
    """Whether a parameter is one of the checkpoint's, which may have it under other parents."""
    ending = "." + ".".join(canonical(name).split(".")[-3:])
    # transformers 4 saved CLIP and SigLIP inside a `vision_model`, which they no longer have.
    spellings = stored | {each.replace(".vision_model.", ".") for each in stored}
    return any(f".{each}".endswith(ending) for each in spellings)


def tower_embeddings(model: Any, folder: Folder, probe: Probe, medium: Bytes | Floats) -> Floats:
    """What transformers' processor and towers make of an image or an audio clip, as the rows that libmtmd gives."""
    with torch.no_grad():
        return np.asarray(probe.features(model, _prepared(model, folder, probe, medium)).float().numpy())


def can_resize(probe: ImageProbe) -> bool:
    """Whether the source's own image processor can run here. Some need torchvision."""
    return probe.stand_in is None or bool(transformers.utils.is_torchvision_available())


def _prepared(model: Any, folder: Folder, probe: Probe, medium: Bytes | Floats) -> Inputs:
    if isinstance(probe, ImageProbe) and probe.prepare:
        return probe.prepare(medium)
    if isinstance(probe, ImageProbe) and probe.stand_in and not can_resize(probe):
        return probe.stand_in(medium)
    if not isinstance(probe, ImageProbe) and probe.extract:
        return probe.extract(medium)
    with tempfile.TemporaryDirectory() as copy:  # the folder may be on the Hub, and may name code of its own
        model.config.save_pretrained(copy)
        for name in filter(folder.has, (FLAT_FILE, NESTED_FILE)):
            Path(copy, name).write_text(json.dumps(_without_foreign_keys(folder.json(name))))
        if isinstance(probe, ImageProbe):
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            processor = AutoImageProcessor.from_pretrained(copy, backend="torchvision" if probe.stand_in else "pil")
            return dict(processor([medium], input_data_format="channels_last", return_tensors="pt", **probe.options))
        extractor = transformers.AutoFeatureExtractor.from_pretrained(copy)
    if probe.prepare:
        return probe.prepare(extractor, medium)
    return dict(extractor([medium], sampling_rate=probe.sampling_rate, return_tensors="pt"))
