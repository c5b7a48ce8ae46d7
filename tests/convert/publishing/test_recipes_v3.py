"""Recipes of version 3: the built-in corpus, transforms, and how the earlier versions are read."""

import json
import re
import shutil

import pytest

from gguf_tools import Error
from hf2gguf import calibrate, publish
from hf2gguf.publishing.card import Card
from hf2gguf.publishing.card_sections import sections_of
from hf2gguf.publishing.manifest import Manifest
from hf2gguf.publishing.parsing import files_of
from hf2gguf.publishing.provenance import Provenance
from hf2gguf.publishing.recipe import read_recipe
from hf2gguf.quantizing import calibrated
from hf2gguf.reports import FileVerdict
from hf2gguf.text.chunks import BUILT_IN_TEXT
from tests.support.commands import ROOT, conforming
from tests.support.releases import assert_commands_reproduce, manifest_in, recipe_in

BRIEFLY = "chunks = 2\ncontext = 32\n"
STORED = ROOT / "tests/data/release-14ffffa/dist/Tiny-GGUF"


@pytest.fixture
def release(folder, tmp_path):
    def go(keys, version=3, verify="none", **options):
        recipe = recipe_in(tmp_path, f'verify = "{verify}"\n{BRIEFLY}{keys}', version=version)
        (model,) = publish(recipe, tmp_path, upload=False, **options).models
        return model

    return go


def test_transforms_share_a_pass_over_the_corpus_and_are_recorded(release, folder, tmp_path, monkeypatch):
    passes, one_pass, dist = [], calibrated.encode_calibrated, tmp_path / "T-GGUF"
    monkeypatch.setattr(calibrated, "encode_calibrated", lambda *a: passes.append(len(a[0])) or one_pass(*a))
    types = '"f16", "q4_0", { type = "q5_0", transform = "scale" }, { type = "q8_0", transform = "none" }'
    keys = f'calibrate = "builtin"\ntransform = "hadamard"\ntypes = [{types}]\n'
    model = release(keys)
    assert model.outcome == "done", model.error
    assert passes == [3]
    manifest, card = manifest_in(dist), (dist / "README.md").read_text()
    assert [build["transforms"] for build in manifest["builds"]] == [[], ["hadamard"], ["scale"], []]
    assert manifest["options"]["calibrate"] == manifest["matrix"]["text"] == "builtin"
    assert "64 tokens of hf2gguf's built-in corpus, which is model-written" in card
    assert "model-written: `T-Q4_0.gguf`, `T-Q5_0.gguf`, `T-Q8_0.gguf`." in card
    assert re.search(r"not load in Ollama\. \(For `T-Q4_0.gguf`", card)
    assert re.search(r"lora2gguf --text-model.* \(For `T-Q5_0.gguf`", card)
    calibrate(folder, plain := tmp_path / "plain.gguf", text="builtin", chunks=2, context=32)
    assert plain.read_bytes() == (dist / "T-imatrix.gguf").read_bytes()

    changed = release(keys.replace('transform = "scale"', 'transform = "hadamard"'), dry_run=True)
    assert [build.found for build in changed.builds] == ["built", "built", "missing", "built"]
    assert all(build.edited for build in release(keys + 'general_description = "Better"').builds)
    assert_commands_reproduce(dist, tmp_path, monkeypatch)


def test_the_card_offers_a_rotated_file_only_where_it_loads():
    manifest = Manifest.model_validate_json((STORED / "manifest.json").read_text())

    def sections():
        return sections_of(Card(manifest, None, Provenance(), 64, []))

    usual = re.search(r"llama-cli -m (\S+)", sections()["running"])[1]
    assert "Ollama" not in sections()["choosing"]
    (other,) = [build for build in manifest.builds if build.label == "6.5bpw"]
    for build in manifest.builds:
        build.transforms = [] if build is other else ["hadamard"]
    assert usual != "Tiny-6.5bpw.gguf" == re.search(r"llama-cli -m (\S+)", sections()["running"])[1]
    assert re.search(r"older llama.cpp \|\n.*\n.*\| \[Tiny-6.5bpw.gguf\]\S+ \|\n", sections()["choosing"])
    other.transforms = ["hadamard"]
    assert "| none |" in sections()["choosing"]


@pytest.mark.parametrize(
    ("keys", "version", "message"),
    [
        ('types = ["q4_0"]\ntransform = "scale"', 1, "transform needs schema_version = 3"),
        ('types = [{ type = "q4_0", transform = "scale" }]', 2, "transform needs schema_version = 3"),
        ('types = [{ type = "q4_0", effort = "high" }]', 3, "Version 3 has no effort"),
        ('types = ["q4_0"]\ntransform = "other"', 3, "transform"),
        ('types = ["q4_0"]\ntransform = "scale"\nadapter = [{ source = "a", name = "A" }]', 3, "adapters would be"),
        ('types = [{ type = "q4_0", transform = "auto" }]\nadapter = [{ source = "a", name = "A" }]', 3, "adapters"),
    ],
)
def test_a_bad_recipe_is_refused(keys, version, message, tmp_path):
    with pytest.raises(Error, match=message):
        publish(recipe_in(tmp_path, keys, version=version), tmp_path, upload=False)


@pytest.mark.parametrize(
    ("version", "keys"),
    [(1, 'types = ["q8_0"]\neffort = "high"'), (2, 'types = [{ type = "q8_0", effort = "high" }]\neffort = "normal"')],
)
def test_effort_is_passed_over_in_an_earlier_version(version, keys, tmp_path):
    def read(keys):
        (model,) = read_recipe(recipe_in(tmp_path, f'calibrate = "self"\n{keys}', version=version))
        return model

    earlier, plain = read(keys), read('types = ["q8_0"]')
    assert [each.subject for each in earlier.warnings] == ["effort"] and not plain.warnings
    assert earlier.options == plain.options
    assert [(it.key, dict(vars(it.calibration))) for it in files_of(earlier)] == [
        (it.key, dict(vars(it.calibration))) for it in files_of(plain)
    ]
    assert conforming({"schema_version": 2, "model": [{"source": "a", "name": "A", "effort": "high"}]}, "recipe")


def test_a_manifest_with_effort_opens(tmp_path):
    copy = shutil.copytree(STORED.parents[1], tmp_path / "release")
    stored = json.loads((STORED / "manifest.json").read_text())
    stored["options"]["effort"] = "high"
    (copy / "dist/Tiny-GGUF/manifest.json").write_text(json.dumps(stored))
    with (copy / "recipe.toml").open("a") as recipe:
        recipe.write('effort = "high"\n')
    (model,) = publish(copy / "recipe.toml", copy / "dist", upload=False, dry_run=True).models
    assert model.outcome == "done" and not [each for each in model.warnings if "manifest" in each]


def test_files_are_not_verified_on_their_calibration_text(release, tmp_path, monkeypatch):
    texts = []

    def verify(_source, paths, text, **_):
        texts.append(text and text.name)
        verdict = FileVerdict(file="", passed=True, problems=[], suspects=[], warnings=[], size_bytes=0)
        return type("Report", (), {"files": [verdict] * len(paths)})

    monkeypatch.setattr("hf2gguf.verifying.verify.verify", verify)
    lines = [f"This is the line with the number {number}.\n" for number in range(40)]
    for name, part in {"own": lines[:30], "excerpt": lines[10:20], "other": lines[29:]}.items():
        (tmp_path / f"{name}.txt").write_text("".join(part))
    keys = 'types = [{ type = "q8_0", calibrate = "own.txt" }]\nverify_text = '
    assert "repeats the calibration text" in release(keys + '"excerpt.txt"', verify="full").warnings[0]
    assert manifest_in(tmp_path / "T-GGUF")["builds"][0]["verify_text"] is None
    assert not release(keys + '"other.txt"', verify="full").warnings and texts == [None, "other.txt"]
    shutil.copy(BUILT_IN_TEXT, tmp_path / "own.txt")
    assert "verified on their calibration text" in release(keys + '""', verify="full").error
