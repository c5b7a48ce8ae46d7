"""Towers for pictures of any size, and for documents: the settings that libmtmd would silently ignore."""

import json
from pathlib import Path

import pytest

from hf2gguf import Error, convert
from support import projectors

pytestmark = pytest.mark.sweep

ROPE = {"rope_type": "axial", "rope_theta": 100.0}
REFUSED = [
    ("kimi_k25", "vision_config.rope_parameters", ROPE, "RoPE base of 100"),
    ("kimi_k25", "vision_config.merge_kernel_size", [2, 1], "merging patches"),
    ("kimi_k25", "projection_layer_norm_eps", 1e-3, "another epsilon"),
    ("minimax_m3_vl", "vision_config.hidden_act", "quick_gelu", "other than GELU"),
    ("minimax_m3_vl", "vision_config.spatial_merge_size", 3, "merging patches by 3"),
    ("step3p7", "projector_bias", True, "a bias"),
    ("step3p7", "vision_config.image_size", 224, "pictures of 112"),
    ("muse_glimmer", "vision_config.layer_types", ["full_attention"] * 2, "pattern of windows"),
    ("muse_glimmer", "vision_config.layer_norm_eps", 1e-3, "different epsilons"),
    ("paddleocr_vl", "vision_config.hidden_act", "silu", "activation silu"),
    ("hunyuan_vl", "vision_config.interpolate_mode", "bicubic", "bicubic interpolation"),
    ("inkling2", "vision_config.hidden_act", "silu", "activation silu"),
    ("dots3_note", "vision_config.router_scale", 2.0, "weighting of experts"),
    ("dots3_note", "audio_config.rope_parameters.partial_rotary_factor", 1.0, "RoPE in the audio tower"),
    ("deepseek_ocr2", "vision_config.sam_config.global_attn_indexes", [1], "pattern of windows"),
    ("deepseek_ocr2", "vision_config.encoder_config.rope_parameters.rope_theta", 1e4, "another RoPE"),
    ("unlimited_ocr", "vision_config.encoder_config.image_size", 112, "64 positions"),
]


def set_nested(path, dotted_key, value):
    whole = part = json.loads(path.read_text())
    *parents, key = dotted_key.split(".")
    for parent in parents:
        part = part[parent]
    part[key] = value
    path.write_text(json.dumps(whole))


@pytest.mark.parametrize(("name", "key", "value", "message"), REFUSED)
def test_a_setting_that_libmtmd_has_built_in_is_refused(name, key, value, message, tmp_path, out):
    folder = projectors.build(name, tmp_path)
    set_nested(folder / "config.json", key, value)
    with pytest.raises(Error, match=message):
        convert(folder, out, mmproj=True)


@pytest.mark.parametrize(
    ("name", "key", "value"), [("minimax_m3_vl", "max_pixels", 100 * 8 * 8), ("muse_glimmer", "max_image_tokens", 100)]
)
def test_another_limit_of_tokens_names_the_flag(name, key, value, tmp_path, out):
    folder = projectors.build(name, tmp_path)
    set_nested(folder / "processor_config.json", f"image_processor.{key}", value)
    assert "--image-max-tokens 100" in " ".join(convert(folder, out, mmproj=True, dry_run=True).warnings)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("rope_parameters.rope_theta", 500.0, "another base"),
        ("mlp_layer_types", ["sparse", "dense"], "a dense layer after"),
        ("num_key_value_heads", 2, "fewer key-value heads"),
    ],
)
def test_a_document_reader_whose_text_llama_cpp_cannot_run_is_refused(key, value, message, tmp_path, out):
    folder = projectors.build("deepseek_ocr2", tmp_path)
    set_nested(folder / "config.json", f"text_config.{key}", value)
    with pytest.raises(Error, match=message):
        convert(folder, out)


def test_the_published_processor_of_dots3_gives_the_same_file(tmp_path):
    folder = projectors.build("dots3_note", tmp_path)
    saved = convert(folder, tmp_path / "mmproj-saved.gguf", mmproj=True).output
    (folder / "processor_config.json").unlink()
    published = convert(folder, tmp_path / "mmproj-published.gguf", mmproj=True).output
    assert Path(published).read_bytes() == Path(saved).read_bytes()


def test_limits_in_the_wrong_order_are_refused(tmp_path, out):
    folder = projectors.build("hunyuan_vl", tmp_path)
    set_nested(folder / "processor_config.json", "image_processor.max_pixels", 100)
    with pytest.raises(Error, match="over the greatest"):
        convert(folder, out, mmproj=True)
