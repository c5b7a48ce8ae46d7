"""One row for each family: a tiny config with every optional feature on. It drives all tests over families."""

import shutil
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import torch
import transformers

from . import judge, tiny

STRETCHED = {"rope_theta": 1000.0, "original_max_position_embeddings": 32, "factor": 8.0}
YARN = {"rope_type": "yarn", **STRETCHED}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
MSCALED = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
FACTORS = {"long_factor": [1 + i / 2 for i in range(12)], "short_factor": [1 + i / 9 for i in range(12)]}
LONG = {"rope_type": "longrope", "rope_theta": 1000.0, "partial_rotary_factor": 0.75, **FACTORS}


def _by_kind(full, sliding_theta):
    return {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": sliding_theta}}


SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED = {"shared_expert_intermediate_size": 128}
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 64}
ROUTED = GROUPED | {"routed_scaling_factor": 1.5, "first_k_dense_replace": 1, "n_shared_experts": 2}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 4.0}
LATENT = {
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "num_key_value_heads": 4,
}
DELTA = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
MROPE = {"rope_theta": 1000.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
MAMBA = {
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 32,
    "head_dim": 48,
    "chunk_size": 16,
}
GEMMA = {"head_dim": 64, "tie_word_embeddings": True, "final_logit_softcapping": 5.0, **SLIDING}
GEMMA4 = GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": SLIDING["layer_types"] * 2,
    "global_head_dim": 128,
    "vocab_size_per_layer_input": tiny.VOCAB,
    "hidden_size_per_layer_input": 64,
}

# A name's first word is the model type.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 48, "rope_parameters": LLAMA3},
    "mistral": {"tie_word_embeddings": True, "rope_parameters": LINEAR, "sliding_window": 64},
    "mixtral": LOCAL,
    "ministral3": {
        "head_dim": 48,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "smollm3": {"num_hidden_layers": 4, "tie_word_embeddings": True, "rope_parameters": YARN},
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": GRANITE | LOCAL | {"tie_word_embeddings": True},
    "granitemoeshared": GRANITE | LOCAL | {"shared_intermediate_size": 64},
    "qwen2": {"rope_parameters": YARN},
    "qwen2_moe": QWEN_MOE | SHARED | {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 64, "rope_parameters": YARN},
    "qwen3_moe": QWEN_MOE | {"norm_topk_prob": True},
    "qwen3_next": DELTA | QWEN_MOE | SHARED,
    "qwen3_5_text": DELTA | {"rope_parameters": MROPE},
    "qwen3_5_moe_text": DELTA | QWEN_MOE | SHARED | {
        "rope_parameters": MROPE,
        **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},  # smaller than an NVFP4 block
    },
    "nemotron_h": MAMBA | {"layers_block_type": ["linear_attention", "mlp", "full_attention"], "mlp_bias": True},
    "nemotron_h moe": MAMBA | ROUTED | {
        "layers_block_type": ["linear_attention", "moe", "full_attention"],
        "moe_shared_expert_intermediate_size": 128,
        "moe_latent_size": 64,
    },
    "gemma2": GEMMA | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 24, "rope_parameters": _by_kind(LINEAR, 100.0)},
    "gemma4_text": GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text moe": GEMMA4 | {
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    },
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 32},
    "olmo2": {"tie_word_embeddings": True},
    "olmo3": SLIDING | {"rope_parameters": _by_kind(YARN | {"attention_factor": 1.3}, 1000.0)},
    "starcoder2": {"tie_word_embeddings": True},
    "gpt2": {"n_inner": 192, "n_ctx": 256, "tie_word_embeddings": True},
    "glm4": {"head_dim": 48},
    "glm4_moe": ROUTED | {"head_dim": 48, "use_qk_norm": True, "attention_bias": True, "num_nextn_predict_layers": 0},
    "gpt_oss": LOCAL | SLIDING | {"head_dim": 48, "rope_parameters": YARN},
    "minimax_m2": LOCAL | {"head_dim": 48, "rotary_dim": 24},
    "llama4_text": LOCAL | {
        **{"num_hidden_layers": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 256, "head_dim": 48},
        **{"num_experts_per_tok": 1, "rope_parameters": LLAMA3},
    },
    "deepseek_v2": ROUTED | LATENT | {"q_lora_rank": None, "rope_parameters": MSCALED, "n_group": 1, "topk_group": 1},
    "deepseek_v3": ROUTED | LATENT | {"q_lora_rank": 64, "rope_parameters": MSCALED, "num_nextn_predict_layers": 0},
    "bert": {},
    "xlm-roberta": {"pad_token_id": 1, "type_vocab_size": 1},
}  # fmt: skip


def is_encoder(name):
    return name in ("bert", "xlm-roberta")


@cache
def _built(name, root):
    folder = Path(mkdtemp(dir=root)) / "model"
    settings = dict(FAMILIES[name])
    if is_encoder(name):
        settings |= {"auto": transformers.AutoModel, "num_key_value_heads": None}
    return tiny.build(folder, name.split()[0], **settings)


def build(name, tmp_path):
    """A copy of the family's tiny model."""
    return shutil.copytree(_built(name, tmp_path.parent), tmp_path / "model")


def expected(name, folder):
    """What transformers computes: logits, or an encoder's last states."""
    if not is_encoder(name):
        return tiny.logits(folder)
    with torch.no_grad():
        return (
            transformers.AutoModel.from_pretrained(folder, use_kernels=False)(torch.tensor([tiny.TOKENS]))
            .last_hidden_state[0]
            .numpy()
        )


def found(name, path):
    return judge.states(path, tiny.TOKENS) if is_encoder(name) else judge.logits(path, tiny.TOKENS)


def add_mtp(name, folder):
    """transformers builds no MTP layer, so one is made from copies of the model's own, under the published names."""
    joining = {"eh_proj": (128, 256), "enorm": (128,), "hnorm": (128,)}
    if name.startswith("qwen"):
        copies, prefix = {"model.layers.1.": "mtp.layers.0."}, "mtp."
        own = dict(zip(("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), joining.values(), strict=True)) | {
            "norm": (128,)
        }
    elif name.startswith("nemotron"):
        copies, prefix = {"backbone.layers.2.": "mtp.layers.0.", "backbone.layers.1.": "mtp.layers.1."}, "mtp.layers."
        own = {f"0.{module}": shape for module, shape in joining.items()} | {"1.final_layernorm": (128,)}
    else:
        copies, prefix = {"model.layers.1.": "model.layers.2."}, "model.layers.2."
        own = joining | {
            "shared_head.norm": (128,),
            "shared_head.head": (tiny.VOCAB, 128),
            "embed_tokens": (tiny.VOCAB, 128),
        }

    def add(tensors):
        for old, new in copies.items():
            tensors |= {key.replace(old, new): tensor / 2 for key, tensor in tensors.items() if key.startswith(old)}
        tensors |= {f"{prefix}{module}.weight": torch.randn(shape) for module, shape in own.items()}

    tiny.edit_tensors(folder, add)
