"""Mistral's own format, params.json and consolidated.safetensors, put into transformers' terms."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import Document, validated

from .fields import Count, Flag, Layers, Length, Positive, Size
from .folder import Folder
from .inventory import read_tensors
from .names import renamed
from .raw import RawTensor

PARAMS = "params.json"
IMAGE_SETTINGS = "mistral_image_settings"  # our key for what a processor's config would hold
_WEIGHTS = "consolidated.safetensors"
_USUAL_CONTEXT = 32768  # of the releases whose params.json gives none
_USE_HF = "Convert the model's release in transformers' format."
_HARMLESS = ("vision_encoder", "model_type", "moe.expert_parallel", "moe.expert_model_parallel")
# These have no default: a null is refused, where a missing key would get transformers'.
_ENCODER_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size")
_LATENT_KEYS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")

# mistral-common normalizes every image with these, and no file states them.
_IMAGE_MEAN = [0.48145466, 0.4578275, 0.40821073]
_IMAGE_STD = [0.26862954, 0.26130258, 0.27577711]

# Each is applied in turn to a tensor's name.
_RENAMES = (
    (r"^vision_encoder\.", "vision_tower."),
    (r"^vision_language_adapter\.w_in\.", "vision_language_adapter.linear_1."),
    (r"^vision_language_adapter\.w_out\.", "vision_language_adapter.linear_2."),
    (r"^vision_language_adapter\.", "multi_modal_projector."),
    (r"^patch_merger\.", "multi_modal_projector.patch_merger."),
    (r"^pre_mm_projector_norm\.", "multi_modal_projector.norm."),
    (r"^tok_embeddings\.", "embed_tokens."),
    (r"^output\.", "lm_head."),
    (r"^(layers\.\d+)\.attention_norm\.", r"\1.input_layernorm."),
    (r"^(layers\.\d+)\.ffn_norm\.", r"\1.post_attention_layernorm."),
    (r"^(layers\.\d+)\.attention\.", r"\1.self_attn."),
    (r"\.w(q|k|v|o|q_a|q_b|kv_b)\.", r".\1_proj."),
    (r"\.wkv_a_with_mqa\.", ".kv_a_proj_with_mqa."),
    (r"\.(q_a|kv_a)_norm\.", r".\1_layernorm."),
    (r"^(layers\.\d+)\.feed_forward\.", r"\1.mlp."),
    (r"^(layers\.\d+)\.(gate|experts|shared_experts)\.", r"\1.mlp.\2."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.(q|k|v|kv)_fake_quantizer\.qscale_act$", r".\1_scale"),
    (r"\.qscale_weight$", ".weight_scale"),
    (r"\.qscale_act$", ".input_scale"),
)


class _Open(Document):
    """Keeps the keys that it does not know, so that they get the warning that config.json's do."""

    model_config = ConfigDict(extra="allow")


class _Experts(_Open):
    num_experts: Size
    num_experts_per_tok: Size
    # Mixtral has none of these.
    expert_hidden_dim: Size | None = None
    num_shared_experts: Count = 0
    first_k_dense_replace: Count = 0
    num_expert_groups: Size = 1
    num_expert_groups_per_tok: Size = 1
    routed_scale: Positive = 1.0
    route_every_n: Literal[1] = 1


class _Yarn(Document):
    factor: Positive
    original_max_position_embeddings: Length
    beta: Positive = 32.0
    alpha: Positive = 1.0
    apply_scale: bool = True


class _Temperature(Document):
    beta: Positive
    original_max_position_embeddings: Length


class _Quantization(Document):
    qformat_weight: Literal["fp8_e4m3"]
    block_size_out: Size | None = None
    block_size_in: Size | None = None


class _Params(_Open):
    dim: Size
    n_layers: Layers
    hidden_dim: Size
    n_heads: Size
    n_kv_heads: Size | None = None
    head_dim: Size | None = None
    vocab_size: Size
    norm_eps: Positive
    rope_theta: Positive | None = None
    activation: str = "silu"
    tied_embeddings: Flag = False
    max_position_embeddings: Length | None = None
    max_seq_len: Length | None = None
    sliding_window: Length | list[Length | None] | None = None
    yarn: _Yarn | None = None
    llama_4_scaling: _Temperature | None = None
    moe: _Experts | None = None
    quantization: dict[str, Any] | None = None


def config_from_params(folder: Folder, warnings: list[Diagnostic]) -> dict[str, Any]:
    """What config.json would hold for the folder's params.json. Raises `Error` if that is missing or invalid."""
    if not folder.has(PARAMS):
        raise Error(f"{folder.label} has no {PARAMS}, so it is not in Mistral's format. Leave out --mistral-format.")
    params = validated(_Params, folder.json(PARAMS), PARAMS)
    others = _other_keys(params)
    if "dsa" in others:
        raise Error(f"{PARAMS} asks for sparse attention (dsa), which is not read from Mistral's format. {_USE_HF}")
    context = params.max_position_embeddings or params.max_seq_len
    if context is None:
        text = f"{PARAMS} gives no context length, so {_USUAL_CONTEXT} is taken. Set max_position_embeddings."
        warnings.append(note("guessed-context-length", "max_position_embeddings", text))
    config = {
        "vocab_size": params.vocab_size,
        "hidden_size": params.dim,
        "intermediate_size": params.hidden_dim,
        "num_hidden_layers": params.n_layers,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.n_kv_heads or params.n_heads,
        "rms_norm_eps": params.norm_eps,
        "hidden_act": params.activation,
        "tie_word_embeddings": params.tied_embeddings,
        "max_position_embeddings": context or _USUAL_CONTEXT,
        "sliding_window": _smallest_window(params),
        "rope_parameters": _rope(params),
    }
    if params.quantization:
        config["quantization_config"] = _quantization_config(params.quantization)
    own = _latent_model(params, others) if "kv_lora_rank" in others else _plain_model(params)
    return others | config | own


def with_vision_encoder(folder: Folder, text_config: dict[str, Any]) -> dict[str, Any]:
    """The config of the multimodal model around `text_config`, or that itself if params.json has no vision encoder.

    Nothing is checked here, since the text model converts whatever the encoder's settings are.
    """
    encoder = folder.json(PARAMS).get("vision_encoder")
    if not isinstance(encoder, dict):
        return text_config
    if encoder.get("mm_projector_id") == "patch_merge":
        config = _identity("mistral3", "Mistral3ForConditionalGeneration")
        config["spatial_merge_size"] = encoder.get("spatial_merge_size", 1)
    else:
        config = _identity("llava", "LlavaForConditionalGeneration")
        config["vision_feature_select_strategy"] = "full"
    if "quantization_config" in text_config:
        config["quantization_config"] = text_config["quantization_config"]
    longest_edge = encoder.get("max_image_size") or encoder.get("image_size")
    return config | {
        "text_config": text_config,
        "vision_config": dict.fromkeys(_ENCODER_SIZES) | encoder | {"model_type": "pixtral", "hidden_act": "silu"},
        "vision_feature_layer": -1,
        "multimodal_projector_bias": encoder.get("adapter_bias", True),
        IMAGE_SETTINGS: {"size": {"longest_edge": longest_edge}, "image_mean": _IMAGE_MEAN, "image_std": _IMAGE_STD},
    }


def read_consolidated(folder: Folder, warnings: list[Diagnostic]) -> list[RawTensor]:
    """The tensors of consolidated.safetensors or its shards, under transformers' names. Q and K keep their order."""
    tensors = read_tensors(folder, warnings, _WEIGHTS)
    return [replace(tensor, name=renamed(tensor.name, _RENAMES)) for tensor in tensors]


def _quantization_config(stated: dict[str, Any]) -> dict[str, Any]:
    """`quantization` holds Mistral's own FP8 settings, or a producer's whole config."""
    if "quant_method" in stated and "qformat_weight" not in stated:
        return stated
    if "config_groups" in stated:
        return {"quant_method": "compressed-tensors"} | stated
    own = validated(_Quantization, stated, f"{PARAMS}'s quantization")
    block = [own.block_size_out, own.block_size_in]
    return {"quant_method": "fp8", "weight_block_size": block if all(block) else None}


def _other_keys(params: _Params) -> dict[str, Any]:
    others = dict(params.model_extra or {})
    if params.moe:
        others |= {f"moe.{key}": value for key, value in (params.moe.model_extra or {}).items()}
    return {key: value for key, value in others.items() if value is not None and key not in _HARMLESS}


def _smallest_window(params: _Params) -> int | None:
    """A list has a window for each kind of layer. Within the smallest, no layer's has any effect."""
    if isinstance(params.sliding_window, list):
        return min(filter(None, params.sliding_window), default=None)
    return params.sliding_window


def _rope(params: _Params) -> dict[str, Any]:
    usual_theta = 1e4 if params.sliding_window else 1e6  # only the first Mistral 7B has a window and no theta
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": params.rope_theta or usual_theta}
    if yarn := params.yarn:
        rope |= {"rope_type": "yarn", "factor": yarn.factor, "beta_fast": yarn.beta, "beta_slow": yarn.alpha}
        rope["original_max_position_embeddings"] = yarn.original_max_position_embeddings
        if not yarn.apply_scale:  # the gain is the ratio of these two
            rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    if temperature := params.llama_4_scaling:
        length = temperature.original_max_position_embeddings
        if rope.setdefault("original_max_position_embeddings", length) != length:
            raise Error(f"{PARAMS} gives yarn and llama_4_scaling two original lengths; llama.cpp has one. Correct it.")
        rope["llama_4_scaling_beta"] = temperature.beta
    return rope


def _plain_model(params: _Params) -> dict[str, Any]:
    config: dict[str, Any] = {"head_dim": params.head_dim or params.dim // params.n_heads}
    if params.moe is None:
        if params.llama_4_scaling:
            return config | _identity("ministral3", "Ministral3ForCausalLM")
        return config | _identity("mistral", "MistralForCausalLM")
    mixtrals = _Experts(num_experts=params.moe.num_experts, num_experts_per_tok=params.moe.num_experts_per_tok)
    routing = set(_Experts.model_fields) - {"expert_hidden_dim"}
    if params.llama_4_scaling or params.moe.model_dump(include=routing) != mixtrals.model_dump(include=routing):
        raise Error(f"{PARAMS} has experts that are not Mixtral's, and no latent attention. {_USE_HF}")
    config["intermediate_size"] = params.moe.expert_hidden_dim or params.hidden_dim
    config |= {"num_local_experts": mixtrals.num_experts, "num_experts_per_tok": mixtrals.num_experts_per_tok}
    return config | _identity("mixtral", "MixtralForCausalLM")


def _latent_model(params: _Params, others: dict[str, Any]) -> dict[str, Any]:
    """Mistral Large 3 and Small 4."""
    if params.moe is None:
        raise Error(f"{PARAMS} has latent attention and no experts, as only a draft model has. Convert the main model.")
    experts = {
        "n_routed_experts": params.moe.num_experts,
        "num_experts_per_tok": params.moe.num_experts_per_tok,
        "moe_intermediate_size": params.moe.expert_hidden_dim or params.hidden_dim,
        "n_shared_experts": params.moe.num_shared_experts,
        "first_k_dense_replace": params.moe.first_k_dense_replace,
        "n_group": params.moe.num_expert_groups,
        "topk_group": params.moe.num_expert_groups_per_tok,
        "routed_scaling_factor": params.moe.routed_scale,
    }
    sizes = {key: others.get(key) for key in _LATENT_KEYS}  # a null is not transformers' default
    rope = {"llama_4_scaling_beta": 0.0} | _rope(params)
    return experts | sizes | {"rope_parameters": rope} | _identity("mistral4", "Mistral4ForCausalLM")


def _identity(model_type: str, name: str) -> dict[str, Any]:
    return {"model_type": model_type, "architectures": [name]}
