"""The text model of Voxtral Realtime: a Mistral whose feed-forward norms depend on how far it lags the audio."""

from typing import Any

import numpy as np

from gguf_tools.common.arrays import Floats

from ..checkpoint.fields import Count
from ..mapping.blocks import attention, feed_forward
from ..mapping.blocks.llama import Mistral, llama_layers
from ..mapping.builder import Model
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers

_USUAL_DELAY = 6
_DELAY_THETA = 10000.0
_ADAPTER_WIDTH = 32


def _embedded_delay(config: Any) -> dict[str, Floats]:
    """The sinusoidal embedding of the delay, which transformers' multimodal class gives its text model."""
    pairs = config.hidden_size // 2
    angles = getattr(config, "default_num_delay_tokens", _USUAL_DELAY) * _DELAY_THETA ** (-np.arange(pairs) / pairs)
    return {"t_cond": np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)[None, None]}


class VoxtralRealtime(Mistral):
    """The keys and defaults of transformers' `VoxtralRealtimeTextConfig`, and the delay from the outer config."""

    in_transformers = InTransformers(
        stack_class="models.voxtral_realtime.modeling_voxtral_realtime.VoxtralRealtimeTextModel",
        stack_inputs=_embedded_delay,
    )

    default_num_delay_tokens: Count = _USUAL_DELAY


@family(VoxtralRealtime, "voxtral_realtime_text", "VoxtralRealtimeForConditionalGeneration")
def voxtral_realtime(model: Model, config: VoxtralRealtime) -> None:
    """Map a Mistral with a small network in each layer, which turns the delay into gains."""
    hidden = config.hidden_size
    for layer in llama_layers(model, "mistral3", config):
        feed_forward.add_gated(layer.at("mlp"), hidden, config.intermediate_size)
        layer.linear("ffn_norm_ada_down", "ada_rms_norm.linear1", _ADAPTER_WIDTH, hidden)
        layer.linear("ffn_norm_ada_up", "ada_rms_norm.linear2", hidden, _ADAPTER_WIDTH)
    model.require(config.is_causal is not False, "is_causal false with a window")
    attention.limit_context_to_window(model, config, config.sliding_window)
    model.set({"realtime_delay_tokens": config.default_num_delay_tokens})
