"""Recipes that ask for a projector, an MTP head or an adapter."""

import json
import shutil

import pytest

from gguf_tools import Error
from hf2gguf import publish
from tests.support import adapters, families, ggufs, projectors, tiny
from tests.support.commands import conforming


def released(tmp_path, keys):
    (tmp_path / "recipe.toml").write_text(f'[[model]]\nsource = "model"\nname = "Tiny"\ntypes = ["f16"]\n{keys}')
    (model,) = publish(tmp_path / "recipe.toml", tmp_path / "dist", upload=False).models
    assert model.outcome == "done", (model.error, model.builds)
    folder = tmp_path / "dist/Tiny-GGUF"
    manifest = conforming(json.loads((folder / "manifest.json").read_text()), "manifest")
    return model, {build["files"][0]["name"]: build for build in manifest["builds"]}, (folder / "README.md").read_text()


def test_a_projector_is_added_to_a_release_that_warned_of_it(tmp_path):
    projectors.build("idefics3", tmp_path)
    model, builds, _ = released(tmp_path, "")
    assert list(builds) == ["Tiny-F16.gguf"] and any("`mmproj = true`" in warning for warning in model.warnings)

    model, builds, card = released(tmp_path, 'mmproj = ["f16", "Q8_0"]')
    assert [build.found for build in model.builds] == ["built", "missing", "missing"]
    assert not any("left out" in warning for warning in model.warnings)
    for name in ("mmproj-Tiny-F16.gguf", "mmproj-Tiny-Q8_0.gguf"):
        assert builds[name]["role"] == "mmproj" and builds[name]["checks"] == ["gguf-check", "gguf-verify"]
        assert f"[{name}]({name})" in card and 0 < builds[name]["embedding_error"] < 0.05
    assert "llama-cli -m Tiny-F16.gguf --mmproj mmproj-Tiny-F16.gguf" in card


def test_a_calibrated_release_with_a_projector_does_not_ask_for_one(tmp_path):
    projectors.build("idefics3", tmp_path)
    entry = 'source = "model"\nname = "Tiny"\ntypes = ["q8_0"]\nmmproj = true\nverify = "none"\n'
    (tmp_path / "recipe.toml").write_text(f'schema_version = 3\n[[model]]\n{entry}calibrate = "builtin"\nchunks = 1')
    (model,) = publish(tmp_path / "recipe.toml", tmp_path / "dist", upload=False).models
    assert model.outcome == "done" and [it for it in model.warnings if "projector" in it] == []


@pytest.mark.sweep
def test_an_adapter_is_verified_and_follows_its_source(clean, tmp_path):
    shutil.copytree(clean, tmp_path / "model")
    adapters.train(clean, tmp_path / "legal")
    keys = '[[model.adapter]]\nsource = "legal"\nname = "Legal"'
    _, builds, card = released(tmp_path, keys)
    assert builds["Tiny-lora-Legal_F16.gguf"]["checks"] == ["gguf-check", "gguf-verify"]
    assert "--lora Tiny-lora-Legal_F16.gguf" in card
    adapters.train(clean, tmp_path / "legal", r=3)
    model, builds, _ = released(tmp_path, keys)
    assert [build.found for build in model.builds] == ["built", "missing"]
    assert builds["Tiny-lora-Legal_F16.gguf"]["mean_kld"] < 1e-3


@pytest.mark.sweep
def test_the_mtp_head_leaves_the_models_file(tmp_path):
    folder = families.build("qwen3_5_text", tmp_path)
    families.add_mtp("qwen3_5_text", folder)
    tiny.edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    _, builds, card = released(tmp_path, "mtp = true")
    has_head = {
        name: any("nextn" in tensor for tensor in ggufs.types(tmp_path / "dist/Tiny-GGUF" / name)) for name in builds
    }
    assert has_head == {"Tiny-F16.gguf": False, "mtp-Tiny-F16.gguf": True}
    assert "--model-draft mtp-Tiny-F16.gguf" in card


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('mmproj = ["f16", "F16"]', "mmproj names one type twice"),
        ('mtp = "q9"', "(?i)q9"),
        ('[[model.adapter]]\nsource = "a"\nname = "mtp-a"', "another kind of side file"),
        ('[[model.adapter]]\nsource = "a"\nname = "a"\n' * 2, "two adapters have one name"),
    ],
)
def test_a_bad_recipe_is_refused(tmp_path, keys, message):
    with pytest.raises(Error, match=message):
        released(tmp_path, keys)
