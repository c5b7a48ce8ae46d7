import pytest

from hf2gguf import Error, convert
from tests.support import ggufs, libllama, metrics, packers, tiny
from tests.support.adapters import train
from tests.support.commands import run

TRAINED = tiny.TOKENS[2:5]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "bias": "all"},
        {"rank_pattern": {"q_proj": 2, r"^model\.layers\.1\.mlp\.up_proj": 9}, "alpha_pattern": {"down_proj": 30}},
        {"modules_to_save": ["embed_tokens", "norm"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "rows": 400},
        {"target_modules": ["embed_tokens", "k_proj"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"use_dora": True, "use_rslora": True},
        {"use_dora": True, "target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": TRAINED},
        {"trainable_token_indices": [*TRAINED, 390], "rows": 400},
        {"trainable_token_indices": TRAINED, "target_modules": ["lm_head"]},
        {"trainable_token_indices": {"embed_tokens": TRAINED, "lm_head": [7, 399]}, "rows": 400},
        {"trainable_token_indices": {"lm_head": TRAINED}},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_the_merge_gives_pefts_logits(tmp_path, out, settings, tied):
    base = tiny.build(tmp_path / "base", tie_word_embeddings=tied, attention_bias=True)
    expected = train(base, tmp_path / "adapter", **settings)
    convert(tmp_path / "adapter", out, outtype="f32")
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), expected) < 1e-4


@pytest.mark.parametrize("packer", ["bnb 4-bit", "nvfp4"])
def test_over_a_4_bit_base(tmp_path, out, packer):
    base = tiny.build(tmp_path / "base")
    twin = packers.quantize(base, packers.PACKERS[packer])
    expected = train(twin, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    run("hf2gguf", tmp_path / "adapter", out, "--base", base, "--outtype", "f32")
    assert (
        metrics.distance(libllama.logits(out, tiny.TOKENS), expected)
        < 0.03
        < metrics.distance(tiny.logits(twin), expected)
    )
    assert ggufs.types(out)["blk.0.attn_k.weight"] == packers.PACKERS[packer].written_as


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"peft_type": "IA3"}, "the method IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"r": 4}, r"lora_B\.weight is F32 \[\d+, 5\]"),
        ({"base_model_name_or_path": "/no/such/model"}, "--base"),
    ],
)
def test_what_cannot_be_merged_is_named(clean, tmp_path, out, changes, message):
    train(clean, tmp_path / "adapter")
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(Error, match=message):
        convert(tmp_path / "adapter", out)
