"""The text model of DeepSeek-OCR 2."""

from ..mapping.blocks.deepseek_ocr import DeepSeekOcr, add_deepseek_ocr
from ..mapping.builder import Model
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers


class DeepSeekOcr2(DeepSeekOcr):
    """The keys and defaults of transformers' `DeepseekOcr2TextConfig`."""

    in_transformers = InTransformers(stack_class="DeepseekOcr2TextModel")


@family(DeepSeekOcr2, "deepseek_ocr2_text", "DeepseekOcr2ForConditionalGeneration")
def deepseek_ocr2(model: Model, config: DeepSeekOcr2) -> None:
    """Map the text model of a DeepSeek-OCR 2."""
    add_deepseek_ocr(model, config)
