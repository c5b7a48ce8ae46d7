"""Kimi K2, and the text model of K2.5."""

from gguf import ExpertGatingFuncType

from ..mapping.blocks.deepseek import DeepSeekV3, add_deepseek
from ..mapping.builder import Model
from ..mapping.family import family


@family(DeepSeekV3, "kimi_k2", "KimiK25ForConditionalGeneration")
def kimi_k2(model: Model, config: DeepSeekV3) -> None:
    """Map a K2, which is a DeepSeek V3 under another name."""
    add_deepseek(model, config, ExpertGatingFuncType.SIGMOID)
