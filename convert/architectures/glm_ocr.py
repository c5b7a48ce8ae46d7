"""The text model of GLM-OCR."""

from ..checkpoint.fields import Layers, Length, Positive, Size
from ..mapping.blocks.glm_dense import add_dense_glm
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers


class GlmOcr(Decoder):
    """The keys and defaults of transformers' `GlmOcrTextConfig`."""

    in_transformers = InTransformers(stack_class="GlmOcrTextModel")

    vocab_size: Size = 59392
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Layers = 16
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Length = 131072
    rms_norm_eps: Positive = 1e-5


@family(GlmOcr, "glm_ocr_text", "GlmOcrForConditionalGeneration")
def glm_ocr(model: Model, config: GlmOcr) -> None:
    """Map a dense GLM-4 with M-RoPE and no biases."""
    add_dense_glm(model, config, bias=False, has_mrope=True)
