"""The extra that a recipe is found to need. Where it is none, the release is made without any."""

import json

import pytest

from gguf_tools.common.errors import Error
from hf2gguf.publishing.needed_extra import needed_extra
from hf2gguf.publishing.publish import publish
from hf2gguf.publishing.recipe import read_recipe
from tests.support.releases import recipe_in

UNVERIFIED = 'verify = "none"\n'
PLAIN = UNVERIFIED + 'types = ["q8_0"]\n'


def extra_for(home, keys, source="tiny", version=3, **options):
    return needed_extra(read_recipe(recipe_in(home, keys, source, version)), **options)


@pytest.mark.parametrize(
    ("keys", "extra"),
    [
        ('types = ["q8_0"]', "verify"),
        ('types = ["q8_0"]\nverify = "exact"', "verify"),
        (PLAIN + '[[model]]\nsource = "tiny"\nname = "U"\ntypes = ["q8_0"]', "verify"),
        (PLAIN + 'calibrate = "builtin"', "torch"),
        (PLAIN + 'calibrate = "builtin"\nerror_feedback = false', "torch"),
        (UNVERIFIED + 'types = ["q8_0", { type = "q4_0", calibrate = "self" }]', "torch"),
        (UNVERIFIED + "types = [{ target_bpw = 5 }]", "torch"),
        (PLAIN + 'memory = "8GB"', "torch"),
        (UNVERIFIED + 'types = ["nvfp4"]\na4_share = 0.5', "torch"),
        (PLAIN + '# calibrate = "builtin"', None),
        (UNVERIFIED + 'types = ["bf16"]\ncalibrate = "builtin"', None),
        (PLAIN + 'transform = "hadamard"', None),
    ],
)
def test_it_is_what_the_release_asks_for(folder, tmp_path, without_extras, keys, extra):
    assert extra_for(tmp_path, keys) == extra
    errors = [it.error for it in publish(tmp_path / "recipe.toml", tmp_path / "dist", upload=False).models if it.error]
    assert [f"`{extra}` extra" in error for error in errors] == [True] * bool(extra), errors


def test_a_layer_map_needs_torch_only_for_a_gguf_source(folder, clean_gguf, tmp_path):
    (tmp_path / "map.json").write_text("{}")
    keys = UNVERIFIED + 'quantized_layers = "map.json"'
    assert [extra_for(tmp_path, keys, source) for source in ("tiny", clean_gguf)] == [None, "torch"]


@pytest.mark.parametrize(
    ("names", "extra"),
    [
        (["model/pytorch_model.bin"], "torch"),
        (["model/pytorch_model-00001-of-00002.bin", "model/pytorch_model-00002-of-00002.bin"], "torch"),
        (["model/model.safetensors", "model/pytorch_model.bin", "model/training_args.bin"], None),
        (["model/model.safetensors", "lora/adapter_model.bin"], "torch"),
        (["model/model.safetensors", "lora/adapter_model.bin", "lora/adapter_model.safetensors"], None),
        (["model/model.safetensors", "model/2_Dense/pytorch_model.bin"], "torch"),
        (["model/model.safetensors", "model/2_Dense/pytorch_model.bin", "model/2_Dense/model.safetensors"], None),
    ],
)
def test_pickles_need_torch_where_they_would_be_read(tmp_path, names, extra):
    for name in ["lora/adapter_config.json", *names]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    (tmp_path / "model/modules.json").write_text(json.dumps([{"path": "2_Dense", "type": "models.Dense"}]))
    assert extra_for(tmp_path, PLAIN + '[[model.adapter]]\nsource = "lora"\nname = "L"', "model") == extra
    assert extra_for(tmp_path, PLAIN + 'base = "model"', "lora") == extra


def test_the_released_input_overrules_the_recipe(folder, tmp_path):
    assert extra_for(tmp_path, PLAIN, verify=True) == "verify"
    assert extra_for(tmp_path, PLAIN + 'calibrate = "builtin"', verify=False) == "torch"
    assert [extra_for(tmp_path, 'types = ["q8_0"]', version=1, verify=it) for it in (None, False)] == ["verify", None]
    with pytest.raises(Error, match='Leave out the input verify, or set verify = "none"'):
        extra_for(tmp_path, 'types = ["q8_0"]', verify=False)
