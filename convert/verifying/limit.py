"""How far a right file of these types may diverge from its source."""

from gguf_tools.container.parts import GgufModel

from .reference import Reference

# Rounding alone: llama.cpp holds activations in 16 bits, or in 8 where a weight is quantized.
_FLOOR, _FLOOR_IF_QUANTIZED = 0.004, 0.02
_SQUARED_ERROR_OF_8_BITS = 5e-5
# Near-ties between experts go either way under any rounding.
_EXPERTS_FACTOR = 3
# Divergence for each unit of squared relative weight error. SmolLM2-135M gives about 30.
_PER_SQUARED_ERROR = 100
_NOISE_FACTOR = 3


def default_limit(model: GgufModel, reference: Reference, squared_error: float, divergence: float) -> float:
    """A model can be frailer than the usual limit allows for. That costs a run to find out, so it is done only then."""
    is_quantized = any(tensor.type.is_quantized for tensor in model.tensors.values())
    has_experts = any("_exps." in name for name in model.tensors)
    floor = (_FLOOR_IF_QUANTIZED if is_quantized else _FLOOR) * (_EXPERTS_FACTOR if has_experts else 1)
    usual = floor + _PER_SQUARED_ERROR * squared_error
    if divergence <= usual or not is_quantized or not reference.prepared or reference.is_encoder:
        return usual
    from .simulation import Noise, divergence_under

    noise = Noise(squared_error + _SQUARED_ERROR_OF_8_BITS)
    return max(usual, floor + _NOISE_FACTOR * divergence_under(noise, reference))
