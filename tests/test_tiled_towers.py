"""Towers that tile a picture: their grids, their other layouts, and the settings that libmtmd cannot follow."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from gguf_tools import check
from hf2gguf import Error, convert
from hf2gguf.verifying.samples import picture
from support import ggufs, judge, projectors, tiny

pytestmark = pytest.mark.sweep

ORIGINAL_NAMES = {
    "vision_tower": "vision_model",
    "encoder.layer.": "encoder.layers.",
    "patch_embeddings.projection": "patch_embedding",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "attention.projection_layer": "attn.proj",
    "attention.q_proj": "attn.qkv",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}


def change(folder, part, **settings):
    path = folder / ("processor_config.json" if part == "image_processor" else "config.json")
    content = json.loads(path.read_text())
    (content[part] if part else content).update(settings)
    path.write_text(json.dumps(content))


def to_original_internvl(folder):
    stored, tensors = load_file(folder / "model.safetensors"), {}
    for name, tensor in stored.items():
        if ".attention.k_proj" in name or ".attention.v_proj" in name:
            continue
        if ".attention.q_proj" in name:
            tensor = torch.cat([stored[name.replace("q_proj", f"{letter}_proj")] for letter in "qkv"])
        for port, original in ORIGINAL_NAMES.items():
            name = name.replace(port, original)
        tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    port = json.loads((folder / "config.json").read_text())
    vision = {"architectures": ["InternVisionModel"], "qkv_bias": True, "qk_normalization": False}
    config = {
        "model_type": "internvl_chat",
        "architectures": ["InternVLChatModel"],
        "llm_config": port["text_config"] | {"architectures": ["Qwen2ForCausalLM"]},
        "vision_config": port["vision_config"] | vision | {"image_size": 32, "patch_size": 8},
        "downsample_ratio": 0.5,
        "ps_version": "v2",
        "dynamic_image_size": True,
        "max_dynamic_patch": 6,
    }
    (folder / "config.json").write_text(json.dumps(config))


def test_the_original_internvl_gives_the_file_of_the_port_and_of_the_peer(peer, tmp_path, out):
    folder = projectors.build("internvl", tmp_path)
    ports = convert(folder, tmp_path / "port.gguf", outtype="f16", mmproj=True).output
    to_original_internvl(folder)
    convert(folder, out, outtype="f16", mmproj=True)
    assert {key: it for key, it in ggufs.keys(ports).items() if "clip" in key}.items() <= ggufs.keys(out).items()
    for other in (ports, peer(folder, "--mmproj", "--outtype", "f16")):
        assert ggufs.types(out) == ggufs.types(other)
        assert [it.name for it in check(out, diff=other).diff.tensors if it.note or it.relative_error > 1e-6] == []


@pytest.mark.parametrize(
    ("name", "settings", "size", "tokens"),
    [
        ("cohere2_vision", {}, (480, 480), 5 * 4),  # 2 x 2 tiles and a thumbnail
        ("cohere2_vision", {"crop_to_patches": False}, (480, 480), 4),
        ("lfm2_vl", {}, (672, 672), 4 * 16 + 256),  # 441 tokens are over 1.5 x 256
        ("lfm2_vl", {"max_pixels_tolerance": 2.0}, (672, 672), 256),
        ("lfm2_vl", {"do_image_splitting": False}, (1024, 1024), 256),
    ],
)
def test_libmtmd_cuts_as_many_tiles_as_the_processor_allows(name, settings, size, tokens, tmp_path, out):
    folder = projectors.build(name, tmp_path)
    change(folder, "image_processor", **settings)
    text, projector = (report.output for report in convert(folder, out, outtype="f32", with_mmproj=True))
    [rows] = judge.projected(projector, text, [picture(*size)])
    assert len(rows) == tokens


def test_granites_text_layers_take_the_q_formers_in_the_projectors_order(tmp_path, out):
    text, projector = convert(projectors.build("granite4_vision", tmp_path), out, outtype="f32", with_mmproj=True)
    assert ggufs.keys(text.output)["granite.deepstack_mapping"] == [-1, 1, 2, 3, 4, 5]
    assert ggufs.keys(projector.output)["clip.vision.projector.spatial_offsets"] == [-1, 0, -1, 1, 3, 2]


def test_an_early_lfm2_vl_counts_a_layer_that_it_does_not_store(tmp_path, out):
    folder = projectors.build("lfm2_vl", tmp_path)
    change(folder, "vision_config", num_hidden_layers=3)
    tiny.edit_json(folder / "config.json", vision_feature_layer=-2)
    change(folder, "image_processor", max_image_tokens=512)
    report = convert(folder, out, mmproj=True)
    assert ggufs.keys(out)["clip.vision.block_count"] == 2
    assert any("--image-max-tokens 512" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("name", "part", "settings", "words"),
    [
        ("llama4", "vision_config", {"rope_parameters": {"rope_theta": 100}}, "rope_theta of 100"),
        ("llama4", "vision_config", {"pixel_shuffle_ratio": 0.4}, "pixel shuffle by 0.4"),
        ("janus", "image_processor", {"size": {"height": 32, "width": 48}}, "tiles of 48 x 32"),
        ("janus", "vision_config", {"depth": 3}, "aligner of 3 layers"),
        ("lfm2_vl", None, {"projector_hidden_act": "silu"}, "activation silu"),
        ("lfm3_vl", "vision_config", {"conv_kernel_size": 5}, "conv_kernel_size of 5"),
        ("internvl", "vision_config", {"norm_type": "rms_norm"}, "rms_norm in a tower of this size"),
        ("internvl", None, {"vision_feature_layer": -2}, "another layer"),
        ("minicpmv4_6", "vision_config", {"image_size": 128}, "32 x 32 positions"),
        ("minicpmv4_6", "image_processor", {"slice_mode": False}, "not sliced"),
        ("granite4_vision", None, {"downsample_rate": "3/4"}, "downsample_rate of 3/4"),
    ],
)
def test_what_libmtmd_would_compute_otherwise_is_refused(name, part, settings, words, tmp_path, out):
    folder = projectors.build(name, tmp_path)
    change(folder, part, **settings)
    with pytest.raises(Error, match=words):
        convert(folder, out, mmproj=True)
