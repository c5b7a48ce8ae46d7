"""Give a file's sampling defaults the names of Ollama's parameters."""

import math
from typing import Any

from ..container.values import Metadata, value_at
from ..runtimes.architectures import architecture_name, hyperparameter
from .obstacles import IN_OWN_ENGINE, OLLAMA

_PARAMETERS = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repeat_penalty", float),
    "penalty_last_n": ("repeat_last_n", int),
}
_LACKING = ("mirostat", "xtc_probability", "sequence")
# A generation_config.json leaves out what transformers does anyway. Ollama's own are 0.8, 40 and 0.9.
_TRANSFORMERS_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}


def sampling_parameters(metadata: Metadata) -> dict[str, Any]:
    """Ollama's penalty of 1.1 is always undone. Its other defaults stay only if the file says nothing of sampling."""
    stated = {}
    for key, (name, kind) in _PARAMETERS.items():
        value = value_at(metadata, f"general.sampling.{key}")
        if isinstance(value, int | float) and math.isfinite(value):
            stated[name] = int(value) if kind is int else float(f"{value:.7g}")  # the file has 32-bit floats
    if stated.get("repeat_last_n") == -1 and isinstance(context := hyperparameter(metadata, "context_length"), int):
        stated["repeat_last_n"] = context  # which -1 means to llama.cpp's server, and not to its sampler
    says_how_to_sample = stated.keys() & {*_TRANSFORMERS_DEFAULTS, "min_p"}
    return (_TRANSFORMERS_DEFAULTS if says_how_to_sample else {}) | {"repeat_penalty": 1.0} | stated


def unmatched_sampling(metadata: Metadata) -> dict[str, str]:
    """A sentence on the samplers that the file asks for, and that Ollama lacks."""
    keys = [key for name in _LACKING if value_at(metadata, key := f"general.sampling.{name}")]
    sentences = [f"Ollama has no parameter for {' or '.join(keys)}."] if keys else []
    if sampling_parameters(metadata)["repeat_penalty"] != 1 and architecture_name(metadata) in IN_OWN_ENGINE:
        sentences.append(f"{OLLAMA} runs this architecture in its own engine, which ignores repeat_penalty.")
    return {"sampling": " ".join(sentences)} if sentences else {}
