import pytest

from hf2gguf import Error, convert, convert_adapter
from tests.support import families, ggufs, libllama, metrics, packers, tiny
from tests.support.adapters import train
from tests.support.commands import run

TRAINED = tiny.TOKENS[2:5]
WEIGHTS = "adapter_model.safetensors"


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


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings", "has_own_head"),
    [
        ("gemma2", {"trainable_token_indices": TRAINED, "rows": 400}, False),
        ("gemma2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, False),
        ("gpt2", {"trainable_token_indices": TRAINED}, False),
        ("gpt2", {"target_modules": ["wte"], "ensure_weight_tying": True}, True),  # PEFT does not know the name
        ("bloom", {"target_modules": ["word_embeddings"], "rows": 400}, True),
        ("gpt_neox", {"trainable_token_indices": [*TRAINED, 399], "rows": 400}, True),
    ],
)
def test_embeddings_of_other_names_and_architectures_with_no_head(tmp_path, out, family, settings, has_own_head):
    expected = train(families.build(family, tmp_path), tmp_path / "adapter", **settings)
    convert(tmp_path / "adapter", out, outtype="f32")
    assert metrics.typical_distance(libllama.logits(out, tiny.TOKENS), expected) < families.limit(family)
    assert ("output.weight" in ggufs.types(out)) == has_own_head


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tied_base_that_stores_only_its_head(tmp_path, out):
    base = tiny.build(tmp_path / "base", tie_word_embeddings=True)
    expected = train(base, tmp_path / "adapter", target_modules=["lm_head"])
    tiny.edit_tensors(tmp_path / "adapter", lambda it: {k: v for k, v in it.items() if "lora" in k}, WEIGHTS)
    tiny.edit_tensors(base, lambda it: it.update({"lm_head.weight": it.pop("model.embed_tokens.weight")}))
    convert(tmp_path / "adapter", out, outtype="f32")
    assert metrics.distance(libllama.logits(out, tiny.TOKENS), expected) < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"target_modules": ["lm_head"]}),
        ("gemma2", {"modules_to_save": ["lm_head"]}),
        ("gemma2", {"trainable_token_indices": {"lm_head": TRAINED}}),
        ("llama", {"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM", "modules_to_save": ["norm"]}),
    ],
)
def test_neither_command_sends_to_the_other_what_that_refuses(tmp_path, out, family, settings):
    train(families.build(family, tmp_path), tmp_path / "adapter", **settings)
    for function in (convert, convert_adapter):
        with pytest.raises(Error, match=r"[Tt]rain it again") as refusal:
            function(tmp_path / "adapter", out)
        assert "hf2gguf" not in str(refusal.value) and "lora2gguf" not in str(refusal.value)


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
        ({"peft_type": "IA3"}, r"the method IA3.*merge_and_unload"),
        ({"peft_type": "PREFIX_TUNING", "use_dora": True}, "PEFT cannot merge it either"),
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
