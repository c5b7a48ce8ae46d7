"""What llama.cpp b9222 lacks. It stands for the older builds that users have."""

NAME = "b9222 (May 2026)"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Among those that we have a record of.
UNKNOWN_ARCHITECTURES = _names(
    "beam cohere2moe deepseek32 deepseek4 dflash dots3note eagle3 flint gemma-embedding2 gemma4-assistant glm5-next "
    "granite_swa hrm_text hy_v3 hy_v4 inkling2 inkling2_loop kimi-k3 kimi-k31 kolibri1 laguna lfm3 mellum minimax-01 "
    "minimax-m3 mistral-large4 muse-glimmer muse-spark qwen4exp zaya1"
)
UNKNOWN_PRE_TOKENIZERS = _names(
    "cohere2moe domyn-edge domyn-small flint glm5 granite-embed-multi-97m hy_v4 inkling2 k2-horizon laguna mellum2 "
    "minicpm5 nemotron-3.5-embed spark2_5 talkie tekken-num3 ufakzeka zonos3"
)
# It refuses `attn_qkv` in the attention layers of these, or crashes.
WITHOUT_FUSED_QKV = _names("gemma3n gemma4 kimi-linear minimax-m2 olmo2 olmoe qwen35 qwen35moe qwen3next step35")
# Its libmtmd does not have these names.
UNREAD_PROJECTOR_KEYS = (
    "clip.vision.image_resize_algo",
    "clip.vision.max_slice_nums",
    "clip.vision.preproc_max_pixels_tolerance",
    "clip.vision.preproc_tile_size",
)
