"""The text model of Unlimited-OCR."""

from gguf_tools.common.diagnostics import major_difference

from ..checkpoint.fields import Layers, Length, Size
from ..mapping.blocks.deepseek_ocr import DeepSeekOcr, add_deepseek_ocr
from ..mapping.builder import Model
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers


class UnlimitedOcr(DeepSeekOcr):
    """The keys and defaults of transformers' `UnlimitedOcrTextConfig`."""

    in_transformers = InTransformers(stack_class="UnlimitedOcrTextModel")

    vocab_size: Size = 129280
    hidden_size: Size = 1280
    intermediate_size: Size = 6848
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 10
    num_key_value_heads: Size | None = 10
    max_position_embeddings: Length = 32768
    moe_intermediate_size: Size = 896
    sliding_window: Length = 128


@family(UnlimitedOcr, "unlimited_ocr_text", "UnlimitedOcrForConditionalGeneration")
def unlimited_ocr(model: Model, config: UnlimitedOcr) -> None:
    """Map the text model of an Unlimited-OCR, which is DeepSeek-OCR's with a window over what it has written."""
    add_deepseek_ocr(model, config)
    if config.sliding_window < config.max_position_embeddings:
        model.warnings.append(
            major_difference(
                "output-window",
                "sliding_window",
                f"This model attends to the prompt and to the last {config.sliding_window} tokens that it wrote, but "
                "llama.cpp attends to all, so every later token of an answer is computed otherwise.",
            )
        )
