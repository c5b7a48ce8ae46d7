"""What the rows of test_projectors.py do not show of Gemma's and Pixtral's towers: other formats, and refusals."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hf2gguf import Error, convert
from hf2gguf.drafts.projector import map_projector
from hf2gguf.loading import load
from hf2gguf.options import MappingOptions, SourceOptions
from hf2gguf.running.towers import load_towers, tower_embeddings
from hf2gguf.verifying.samples import medium_for, picture
from support import ggufs, judge, projectors, tiny, wrapped
from support.mistral import image, write_tekken

BREAK = 12  # in tekken.json
PARAMS = {"dim": 128, "n_layers": 2, "hidden_dim": 192, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 384}
PARAMS |= {"norm_eps": 1e-5, "max_position_embeddings": 256}
MISTRALS_NAMES = {
    r"language_model\.(model\.)?": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "vision_tower": "vision_encoder",
    r"multi_modal_projector\.norm": "pre_mm_projector_norm",
    r"multi_modal_projector\.patch_merger": "patch_merger",
    r"multi_modal_projector\.linear_1": "vision_language_adapter.w_in",
    r"multi_modal_projector\.linear_2": "vision_language_adapter.w_out",
    r"(self_attn|attention)\.(\w)_proj": r"attention.w\2",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}
ENCODER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
ENCODER |= {"num_channels": 3, "image_size": 96, "patch_size": 4, "rope_theta": 10000.0}
MERGER = {"mm_projector_id": "patch_merge", "spatial_merge_size": 2, "add_pre_mm_projector_layer_norm": True}
# For a row, what params.json says of its encoder.
ENCODERS = {"mistral3": ENCODER | MERGER | {"adapter_bias": False, "max_image_size": 72}, "llava pixtral": ENCODER}


def as_mistral_saves_it(source, folder, encoder):
    """The text model's Q and K keep their order, since only the tower is judged."""
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if re.match(r"vision_tower.*[qk]_proj", name):
            tensor = tensor.reshape(2, 2, 16, 64).transpose(1, 2).reshape(64, 64).contiguous()
        for pattern, replacement in MISTRALS_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    folder.mkdir()
    save_file(tensors, folder / "consolidated.safetensors")
    tiny.edit_json(folder / "params.json", **PARAMS | {"vision_encoder": encoder})
    write_tekken(folder)
    return folder


@torch.no_grad()
def embedded_as_mistral_does(source, encoder, pixels):
    """mistral-common's pixels through transformers' tower, with the embedding of a break between rows."""
    model, (height, width, _) = wrapped.load(source), pixels.shape
    values = torch.tensor(image.normalize(pixels.astype(np.float32), image.DATASET_MEAN, image.DATASET_STD))
    (features,) = model.model.get_image_features(
        values[None], image_sizes=torch.tensor([[height, width]])
    ).pooler_output
    rows = features.chunk(height // encoder["patch_size"] // encoder.get("spatial_merge_size", 1))
    row_break = model.get_input_embeddings()(torch.tensor([BREAK]))
    return torch.cat([part for row in rows for part in (row, row_break)][:-1]).numpy()


@pytest.mark.parametrize("name", projectors.sample("mistral3", among=ENCODERS))
def test_a_tower_in_mistrals_format(name, tmp_path, out):
    source = projectors.build(name, tmp_path)
    folder = as_mistral_saves_it(source, tmp_path / "own", ENCODERS[name])
    text, projector = convert(folder, out, outtype="f32", with_mmproj=True, mmproj_type="f32")
    checkpoint = load(folder, SourceOptions())
    mapped = map_projector(checkpoint, MappingOptions()).model
    (probe,) = mapped.probes
    expected = embedded_as_mistral_does(source, ENCODERS[name], medium_for(probe))
    (found,) = judge.projected(projector.output, text.output, [medium_for(probe)])
    assert judge.distance(found, expected) < 5e-3
    towers = load_towers(checkpoint.whole_config, mapped.weights)
    assert judge.distance(tower_embeddings(towers, checkpoint.folder, probe, medium_for(probe)), expected) < 1e-5


def test_an_incomplete_encoder_stops_only_the_projector(tmp_path, out):
    encoder = {key: value for key, value in ENCODERS["mistral3"].items() if key != "num_attention_heads"}
    folder = as_mistral_saves_it(projectors.build("mistral3", tmp_path), tmp_path / "own", encoder)
    assert "--with-mmproj" in convert(folder, out, dry_run=True).warnings[0]
    with pytest.raises(Error, match="num_attention_heads"):
        convert(folder, out, mmproj=True)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["mistral3", "mistral_large4"])
def test_the_break_between_rows_is_the_text_models_embedding(name, tmp_path, out):
    folder = projectors.build(name, tmp_path)
    text, projector = convert(folder, out, outtype="f32", with_mmproj=True, mmproj_type="f32")
    (found,) = judge.projected(projector.output, text.output, [picture(24, 16)])
    assert np.array_equal(found[3], wrapped.load(folder).get_input_embeddings().weight[382].detach())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "stated_type", "projector_type"),
    [("lighton_ocr", "mistral3", "lightonocr"), ("mistral3", "ministral3", "pixtral")],
)
def test_the_class_wins_over_a_borrowed_model_type(name, stated_type, projector_type, tmp_path, out):
    folder = projectors.build(name, tmp_path)
    tiny.edit_json(folder / "config.json", model_type=stated_type)
    assert convert(folder, out, mmproj=True).warnings == []
    assert ggufs.keys(out)["clip.projector_type"] == projector_type


def test_a_tokenizer_with_no_break_is_refused(tmp_path, out):
    folder = projectors.build("mistral3", tmp_path)
    tiny.tokenizer().save_pretrained(folder)
    with pytest.raises(Error, match=r"no \[IMG_BREAK\]"):
        convert(folder, out, mmproj=True)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("gemma3", "mm_tokens_per_image", 16, "36 patches pooled into 16"),
        ("gemma3", "image_processor.size", {"height": 48, "width": 64}, r"\[48, 64\] pixels"),
        ("gemma4", "vision_config.rope_parameters", {"rope_theta": 1e4}, "rope_theta of 10000"),
        ("gemma4", "vision_config.hidden_activation", "silu", "activation silu"),
        ("gemma4", "image_processor.pooling_kernel_size", 2, "pooling_kernel_size"),
        ("gemma4", "audio_config.attention_context_right", 2, "attention_context_right = 2"),
        ("gemma4", "feature_extractor.preemphasis", 0.97, "preemphasis = 0.97"),
        ("gemma4", "feature_extractor.feature_size", 80, "80 mel bins"),
        ("gemma4 audio alone", "audio_config", None, "no vision_config or audio_config"),
        ("gemma4_unified", "feature_extractor.audio_samples_per_token", 320, "320 samples"),
        ("gemma4_unified", "feature_extractor.sampling_rate", 24000, "24000 Hz"),
        ("mistral3", "vision_feature_layer", [-2, -1], "several layers"),
        ("mistral3", "projector_hidden_act", "silu", "projector_hidden_act silu"),
        ("mistral3", "text_config.rms_norm_eps", 0.01, "rms_norm_eps of 0.01"),
        ("llava", "vision_feature_layer", [-1, -2], "vision_feature_layer"),
        ("llava", "vision_feature_layer", 4, "vision_feature_layer 4 of 3"),
        ("llava", "vision_feature_select_strategy", "full", "strategy full"),
        ("llava", "vision_config.model_type", "dinov2", "dinov2"),
        ("llava", "image_processor.crop_size", 24, r"\[24, 32\] pixels"),
    ],
)
def test_what_libmtmd_would_compute_otherwise_is_refused(name, place, value, message, tmp_path, out):
    folder = projectors.build(name, tmp_path)
    part, _, key = place.rpartition(".")
    path = folder / ("processor_config.json" if part in ("image_processor", "feature_extractor") else "config.json")
    settings = json.loads(path.read_text())
    (settings[part] if part else settings)[key] = value
    path.write_text(json.dumps(settings))
    with pytest.raises(Error, match=message):
        convert(folder, out, mmproj=True)
