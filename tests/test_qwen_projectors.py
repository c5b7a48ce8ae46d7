"""What the towers that descend from Qwen2-VL's refuse, and the limits that they write."""

import json

import pytest
from gguf import GGUFReader

from hf2gguf import Error, convert
from support import projectors, tiny


def edit_part(path, part, changes):
    tiny.edit_json(path, **{part: json.loads(path.read_text())[part] | changes})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen2_5_vl", {"window_size": 56}, "windows of 56 pixels"),
        ("qwen2_5_vl", {"fullatt_block_indexes": [1]}, "uneven intervals"),
        ("qwen2_5_vl", {"rope_parameters": {"rope_theta": 500.0}}, "rope_theta = 500"),
        ("qwen2_5_vl", {"spatial_merge_size": 4}, "spatial_merge_size = 4"),
        ("qwen2_5_vl", {"temporal_patch_size": 1}, "temporal_patch_size = 1"),
        ("qwen2_5_vl", {"patch_size": 16}, "not the tower's"),
        ("qwen2_5_vl", {"out_hidden_size": 64}, "embeddings of size 64"),
        ("qwen3_vl", {"deepstack_visual_indexes": [0, 3]}, "name no layer"),
        ("qwen3_vl", {"num_position_embeddings": 35}, "do not form a square"),
    ],
)
def test_a_setting_that_libmtmd_has_fixed_is_refused(name, changes, message, tmp_path, out):
    folder = projectors.build(name, tmp_path)
    edit_part(folder / "config.json", "vision_config", changes)
    with pytest.raises(Error, match=message):
        convert(folder, out, mmproj=True)


@pytest.mark.parametrize(
    ("size", "message"), [(None, "lacks min_pixels"), ({"shortest_edge": 900, "longest_edge": 800}, "at least 900")]
)
def test_limits_that_are_missing_or_conflict_are_refused(size, message, tmp_path, out):
    folder = projectors.build("qwen3_vl", tmp_path)
    edit_part(folder / "processor_config.json", "image_processor", {"size": size})
    with pytest.raises(Error, match=message):
        convert(folder, out, mmproj=True)


def test_a_picture_gives_at_most_4096_embeddings(tmp_path, out):
    folder = projectors.build("qwen2_5_vl", tmp_path)
    edit_part(folder / "processor_config.json", "image_processor", {"min_pixels": 3136, "max_pixels": 12845056})
    convert(folder, out, mmproj=True)
    fields = GGUFReader(out).fields
    assert fields["clip.vision.image_min_pixels"].contents() == 3136
    assert fields["clip.vision.image_max_pixels"].contents() == 4096 * 28 * 28
