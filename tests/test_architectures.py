import pytest

from hf2gguf import convert
from support import judge, tiny

OLD = {"rope_theta": 1000.0, "original_max_position_embeddings": 32, "factor": 8.0}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **OLD},
    "yarn": {"rope_type": "yarn", **OLD},
    "yarn with a gain": {"rope_type": "yarn", "attention_factor": 1.5, **OLD},
    "yarn with a ramp": {"rope_type": "yarn", "beta_fast": 2.0, "beta_slow": 0.5, "truncate": False, **OLD},
}


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("old_keys", [False, True])
def test_rope_scaling(tmp_path, out, rope, old_keys):
    folder = tiny.build(tmp_path / "model", rope_parameters=ROPES[rope])
    expected = tiny.logits(folder)
    if old_keys:
        scaling = {key.replace("rope_type", "type"): value for key, value in ROPES[rope].items()}
        tiny.edit_json(
            folder / "config.json", "rope_parameters", rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling
        )
    convert(folder, out, outtype="f32")
    assert judge.distance(judge.logits(out, tiny.TOKENS), expected) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 48}),
        ("mistral", {"tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 64}),
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True},
        ),
    ],
)
def test_families(tmp_path, out, model_type, settings):
    folder = tiny.build(tmp_path / "model", model_type, save={"max_shard_size": "300KB"}, **settings)
    convert(folder, out, outtype="f32")
    assert judge.distance(judge.logits(out, tiny.TOKENS), tiny.logits(folder)) < 1e-3
