"""Checkpoints of random weights in each stored layout."""

import json
import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

TOKENIZER = Path(__file__).parents[1] / "data/checkpoints/modelopt-llama-mixed"
_RANDOM = np.random.default_rng(0)
_FP8 = ml_dtypes.float8_e4m3fn


def codes(dtype, *shape):
    return np.frombuffer(_RANDOM.bytes(math.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)


def floats(*shape, dtype=ml_dtypes.bfloat16):
    return np.asarray((_RANDOM.random(shape, np.float32) + 0.5) * 0.02).astype(dtype)


def plain(outputs, inputs):
    return {"weight": floats(outputs, inputs)}


def nvfp4(outputs, inputs):
    scales = {name: floats(dtype=np.float32) for name in ("weight_scale_2", "input_scale")}
    group_scales = floats(outputs, inputs // 16, dtype=_FP8)
    return {"weight": codes(np.uint8, outputs, inputs // 2), "weight_scale": group_scales} | scales


def gptq(outputs, inputs):
    return {
        "qweight": codes(np.int32, inputs // 8, outputs),
        "qzeros": np.full((inputs // 128, outputs // 8), 0x77777777, np.int32),
        "scales": floats(inputs // 128, outputs, dtype=np.float16),
        "g_idx": _RANDOM.permutation(inputs).astype(np.int32) // 128,
    }


def awq(outputs, inputs):
    return {
        "qweight": codes(np.int32, inputs, outputs // 8),
        "qzeros": codes(np.int32, inputs // 128, outputs // 8),
        "scales": floats(inputs // 128, outputs, dtype=np.float16),
    }


def packed_int4(outputs, inputs):
    words, scales = codes(np.int32, outputs, inputs // 8), floats(outputs, inputs // 128)
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": np.array([outputs, inputs])}


def mxfp4(outputs, inputs):
    scales = np.full((outputs, inputs // 32), 120, np.uint8)
    return {"weight": codes(np.uint8, outputs, inputs // 2), "weight_scale": scales}


def fp8_blocks(outputs, inputs):
    scales = floats(-(-outputs // 128), inputs // 128, dtype=np.float32)
    return {"weight": (codes(np.uint8, outputs, inputs) & 0xFE).view(_FP8), "weight_scale_inv": scales}


def nf4(outputs, inputs):
    state = json.dumps({"shape": [outputs, inputs], "blocksize": 64, "quant_type": "nf4"}).encode()
    return {
        "weight": codes(np.uint8, outputs * inputs // 2, 1),
        "weight.absmax": floats(outputs * inputs // 64, dtype=np.float32),
        "weight.quant_map": floats(16, dtype=np.float32),
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state, np.uint8),
    }


_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True}
_GROUPS = {"group_0": {"targets": ["Linear"], "weights": _INT4}}
CONFIGS = {
    nvfp4: {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*self_attn*", "*mlp.gate"]},
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "sym": True},
    awq: {"quant_method": "awq", "bits": 4, "group_size": 128},
    packed_int4: {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": _GROUPS},
    mxfp4: {"quant_method": "modelopt", "quant_algo": "MXFP4"},
    fp8_blocks: {"quant_method": "fp8", "weight_block_size": [128, 128]},
    nf4: {"quant_method": "bitsandbytes"},
}


@dataclass(frozen=True)
class Layout:
    model_type: str = "llama"
    linear: object = plain
    outtype: list = field(default_factory=lambda: ["q8_0", "f16"])
    variant: str = ""


LAYOUTS = {
    "Llama": Layout(),
    "Llama, tied and stored twice": Layout(variant="tied"),
    "Llama with a LoRA merged": Layout(variant="lora"),
    "Llama to NVFP4": Layout(outtype=["nvfp4", "q8_0"]),
    "Falcon, interleaved QKV": Layout("falcon"),
    "Kimi K2, NVFP4 experts": Layout("deepseek_v3", nvfp4, ["auto"]),
    "Qwen3-MoE": Layout("qwen3_moe"),
    "Qwen3-VL-MoE, fused and transposed": Layout("qwen3_vl_moe_text"),
    "Llama 4, fused and transposed": Layout("llama4_text"),
    "Llama 4 to NVFP4": Layout("llama4_text", outtype=["nvfp4"]),
    "gpt-oss, interleaved and transposed": Layout("gpt_oss"),
    "gpt-oss, interleaved MXFP4": Layout("gpt_oss", outtype=["auto"], variant="mxfp4"),
    "GPTQ": Layout(linear=gptq),
    "AWQ": Layout(linear=awq),
    "compressed-tensors W4A16": Layout(linear=packed_int4),
    "ModelOpt MXFP4": Layout(linear=mxfp4),
    "Block FP8": Layout(linear=fp8_blocks),
    "bitsandbytes NF4": Layout(linear=nf4),
}


class _Checkpoint:
    def __init__(self, layout, hidden, width, experts, layers):
        self.layout, self.hidden, self.width, self.experts = layout, hidden, width, experts
        self.heads, self.tensors = hidden // 64, {}
        self.config = {
            "model_type": layout.model_type,
            "vocab_size": json.loads((TOKENIZER / "config.json").read_text())["vocab_size"],
            "hidden_size": hidden,
            "intermediate_size": width,
            "num_hidden_layers": layers,
            "num_attention_heads": self.heads,
            "tie_word_embeddings": layout.variant == "tied",
        }
        if layout.linear in CONFIGS:
            self.config["quantization_config"] = CONFIGS[layout.linear]
        is_falcon = layout.model_type == "falcon"
        embedding = floats(self.config["vocab_size"], hidden)
        self.tensors["transformer.word_embeddings.weight" if is_falcon else "model.embed_tokens.weight"] = embedding
        self.tensors["lm_head.weight"] = embedding.copy()
        if is_falcon:
            self.falcon(layers)
            return
        self.put("model.norm.weight", hidden)
        for layer in (f"model.layers.{index}" for index in range(layers)):
            self.put(f"{layer}.input_layernorm.weight", hidden)
            self.put(f"{layer}.post_attention_layernorm.weight", hidden)
            (self.latent_attention if layout.model_type == "deepseek_v3" else self.attention)(f"{layer}.self_attn")
            getattr(self, layout.model_type)(layer)

    def put(self, name, *shape):
        self.tensors[name] = floats(*shape)

    def linear(self, name, outputs, inputs):
        self.tensors |= {f"{name}.{part}": it for part, it in self.layout.linear(outputs, inputs).items()}

    def mlp(self, at):
        self.linear(f"{at}.gate_proj", self.width, self.hidden)
        self.linear(f"{at}.up_proj", self.width, self.hidden)
        self.linear(f"{at}.down_proj", self.hidden, self.width)

    def attention(self, at):
        self.config |= {"num_key_value_heads": 2, "head_dim": 64}
        for name, rows in {"q": self.hidden, "k": 128, "v": 128, "o": self.hidden}.items():
            self.linear(f"{at}.{name}_proj", rows, self.hidden)
            if self.layout.model_type == "gpt_oss":
                self.put(f"{at}.{name}_proj.bias", rows)
            if self.layout.model_type.startswith("qwen3") and name in "qk":
                self.put(f"{at}.{name}_norm.weight", 64)

    def latent_attention(self, at):
        self.config |= {"num_key_value_heads": self.heads, "q_lora_rank": 256}
        shapes = {
            "q_a_proj": (256, self.hidden),
            "q_a_layernorm": (256,),
            "q_b_proj": (self.heads * 192, 256),
            "kv_a_proj_with_mqa": (576, self.hidden),
            "kv_a_layernorm": (512,),
            "kv_b_proj": (self.heads * 256, 512),
            "o_proj": (self.hidden, self.heads * 128),
        }
        for name, shape in shapes.items():
            self.put(f"{at}.{name}.weight", *shape)

    def router(self, name, count_key):
        self.config |= {count_key: self.experts, "num_experts_per_tok": 1}
        self.put(f"{name}.weight", self.experts, self.hidden)

    def fused(self, at):
        self.put(f"{at}.gate_up_proj", self.experts, self.hidden, 2 * self.width)
        self.put(f"{at}.down_proj", self.experts, self.width, self.hidden)

    def llama(self, layer):
        self.mlp(f"{layer}.mlp")

    def qwen3_moe(self, layer, count_key="num_experts"):
        self.config |= {"moe_intermediate_size": self.width, "norm_topk_prob": True}
        self.router(f"{layer}.mlp.gate", count_key)
        for expert in range(self.experts):
            self.mlp(f"{layer}.mlp.experts.{expert}")

    def deepseek_v3(self, layer):
        self.config |= {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0}
        self.qwen3_moe(layer, "n_routed_experts")
        self.put(f"{layer}.mlp.gate.e_score_correction_bias", self.experts)
        self.mlp(f"{layer}.mlp.shared_experts")

    def qwen3_vl_moe_text(self, layer):
        rope = {"rope_type": "default", "mrope_section": [12, 10, 10], "mrope_interleaved": True}
        self.config |= {"moe_intermediate_size": self.width, "rope_scaling": rope}
        self.router(f"{layer}.mlp.gate", "num_experts")
        self.fused(f"{layer}.mlp.experts")

    def llama4_text(self, layer):
        self.router(f"{layer}.feed_forward.router", "num_local_experts")
        self.fused(f"{layer}.feed_forward.experts")
        self.mlp(f"{layer}.feed_forward.shared_expert")

    def gpt_oss(self, layer):
        self.router(f"{layer}.mlp.router", "num_local_experts")
        self.put(f"{layer}.mlp.router.bias", self.experts)
        self.put(f"{layer}.self_attn.sinks", self.heads)
        at, shapes = (
            f"{layer}.mlp.experts",
            {"gate_up": (2 * self.width, self.hidden), "down": (self.hidden, self.width)},
        )
        for name, (outputs, inputs) in shapes.items():
            self.put(f"{at}.{name}_proj_bias", self.experts, outputs)
            if self.layout.variant == "mxfp4":
                self.config["quantization_config"] = {"quant_method": "mxfp4"}
                groups = (self.experts, outputs, inputs // 32)
                self.tensors[f"{at}.{name}_proj_blocks"] = codes(np.uint8, *groups, 16)
                self.tensors[f"{at}.{name}_proj_scales"] = np.full(groups, 120, np.uint8)
        if not self.layout.variant:
            self.fused(at)

    def falcon(self, layers):
        self.config |= {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": self.width}
        del self.config["intermediate_size"]
        norms = ["transformer.ln_f"]
        for layer in (f"transformer.h.{index}" for index in range(layers)):
            norms += [f"{layer}.ln_attn", f"{layer}.ln_mlp"]
            self.linear(f"{layer}.self_attention.query_key_value", self.hidden + 256, self.hidden)
            self.linear(f"{layer}.self_attention.dense", self.hidden, self.hidden)
            self.linear(f"{layer}.mlp.dense_h_to_4h", self.width, self.hidden)
            self.linear(f"{layer}.mlp.dense_4h_to_h", self.hidden, self.width)
        for norm in norms:
            self.put(f"{norm}.weight", self.hidden)
            self.put(f"{norm}.bias", self.hidden)


def build(layout, root, hidden, width, experts, layers=1):
    """Write the checkpoint under `root`. Returns the folder of each Hub id; the last is the one to convert."""
    checkpoint = _Checkpoint(layout, hidden, width, experts, layers)
    (folder := root / "model").mkdir(parents=True)
    save_file(checkpoint.tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOKENIZER / name, folder / name)
    if layout.variant != "lora":
        return {"org/model": folder}
    (adapter := root / "lora").mkdir()
    rank, pairs = 128, {}
    for name, weight in checkpoint.tensors.items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            pairs[f"{module}.lora_A.weight"] = floats(rank, weight.shape[1])
            pairs[f"{module}.lora_B.weight"] = floats(weight.shape[0], rank)
    save_file(pairs, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2, "target_modules": r".*_proj"}
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "org/model"}))
    return {"org/model": folder, "org/lora": adapter}


def stored_bytes(folders):
    return sum(path.stat().st_size for folder in folders.values() for path in folder.glob("*.safetensors"))
