"""Releases of FP4 files: the keys for activation precision, and what the card says of it."""

import json
import re
import shutil

import pytest

from gguf_tools import check
from hf2gguf import convert, publish
from hf2gguf.opening.loading import load
from hf2gguf.options import SourceOptions
from hf2gguf.publishing.building import Builder
from hf2gguf.publishing.matmuls import by_role
from hf2gguf.publishing.parsing import files_of
from hf2gguf.publishing.producer import producer_of
from hf2gguf.publishing.recipe import read_recipe
from hf2gguf.reports import ActivationStudy, Divergence, FileVerdict
from tests.support import ggufs
from tests.support.releases import assert_commands_reproduce, manifest_in, recipe_in


@pytest.fixture
def release(tmp_path):
    def go(keys, source="tiny", **options):
        recipe = recipe_in(tmp_path, keys, source, version=3)
        (model,) = publish(recipe, tmp_path, upload=False, threads=1, runtimes=[], **options).models
        card = tmp_path / "T-GGUF/README.md"
        return model, card.read_text() if card.exists() else ""

    return go


def test_the_card_of_a_producers_file(release, mixed, tmp_path):
    (tmp_path / "short.txt").write_text("A short text, which is enough to compare two models on. " * 3)
    keys = 'types = ["auto"]\nverify_text = "short.txt"\n'
    model, card = release(keys, "mixed")
    assert model.outcome == "done", (model.error, model.builds)
    (build,) = manifest_in(tmp_path / "T-GGUF")["builds"]
    assert build["tagged_kld"] > 2 * build["mean_kld"]
    # Five of the six feed-forward weights, each a ninth of the layers.
    assert f"| 56% | {build['mean_kld']:.2g} | {build['tagged_kld']:.2g} (simulated) |" in card
    assert "| `ffn_down` | 0 | 1 |\n| `ffn_gate`, `ffn_up` | 0-1 | none |\n| `output` | none | yes |" in card
    assert "11 FP4 weights are the source's own" in card and "modelopt 0.49.0" in card
    assert re.search(r"\| CUDA, HIP, MUSA \| Vulkan.*Metal.*100% on the CPU.*SYCL: aborts on F8_E4M3 \|", card)
    assert release(keys, "mixed")[1] == card
    assert not list((tmp_path / "T-GGUF").glob("*.txt"))


def test_max_kld_binds_the_file_as_tagged_where_that_can_be_simulated(release, mixed, tmp_path, monkeypatch):
    def verify(_source, _paths, activations, **_):
        found = Divergence(mean_kld=0.1, mean_kld_error=0, p99_kld=0, top1_agreement=1, perplexity_ratio=1, max_kld=1)
        study = ActivationStudy(w4a8_kld=0.1, tagged_kld=0.3, w4a4_kld=0.5) if activations else None
        empty = {"file": "", "problems": [], "suspects": [], "warnings": [], "size_bytes": 0}
        return type("Report", (), {"files": [FileVerdict(passed=True, divergence=found, activations=study, **empty)]})

    monkeypatch.setattr("hf2gguf.verifying.verify.verify", verify)
    assert release('types = ["auto"]\nmax_kld = 0.4', "mixed")[0].outcome == "done"
    model, _ = release('types = ["auto"]\nmax_kld = 0.2', "mixed")
    assert model.outcome == "check failed" and "0.3, over the max_kld of 0.2" in model.builds[0].problems[0]

    convert(mixed, tmp_path / "source.gguf")
    model, card = release('types = ["auto"]\nmax_kld = 0.2\nreplaces = "mixed"', "source.gguf")
    assert model.outcome == "done", model.error
    assert "only as W4A8" in model.warnings[-1] and "| 0.1 | not simulated |" in card and "does not name" in card


CALIBRATED = 'verify = "none"\ncalibrate = "builtin"\nchunks = 2\ncontext = 32\na4_share = 0.5\n'
LADDER = """types = ["nvfp4", "f8_e4m3", { type = "mxfp4", mix = false, a4_share = 0 }, { target_bpw = 6 }]
budget_types = ["nvfp4", "q8_0"]
"""


def test_the_keys_go_to_the_files_that_they_are_for(tmp_path):
    (recipe,) = read_recipe(recipe_in(tmp_path, CALIBRATED + LADDER, version=3))
    found = [(file.types.a4_share, len(file.types.budget_types)) for file in files_of(recipe)]
    assert found == [(0.5, 0), (None, 0), (0, 0), (0.5, 2)]


def test_an_edit_keeps_the_tags_and_the_input_scales(release, folder, tmp_path, monkeypatch):
    keys, path = CALIBRATED + 'types = ["nvfp4"]\n', tmp_path / "T-GGUF/T-NVFP4.gguf"
    model, card = release(keys)
    assert model.outcome == "done", model.error
    before = shutil.copy(path, tmp_path / "before.gguf")
    share = check(path, mmq_prec="auto").a4_share
    assert 0.35 < share <= 0.5 and f"| {share:.0%} | not measured | not simulated |" in card
    assert "calibrated them on hf2gguf's built-in corpus" in card

    assert not release(keys + 'prec_a4 = { "ffn_up" = false }', dry_run=True)[0].builds[0].edited
    monkeypatch.setattr(Builder, "build", None)
    assert release(keys + 'general_description = "Better"')[0].outcome == "done"
    difference = check(path, diff=before).diff
    assert [each.key for each in difference.metadata] == ["general.description"]
    assert {each.relative_error for each in difference.tensors} == {0}


@pytest.mark.sweep
def test_the_commands_reproduce_a_ladder(release, folder, tmp_path, monkeypatch):
    model, _ = release(CALIBRATED + LADDER)
    assert model.outcome == "done", model.error
    dist = tmp_path / "T-GGUF"
    assert check(dist / "T-MXFP4.gguf", mmq_prec="auto").a4_share == 0
    picked = {kind for name, kind in ggufs.types(dist / "T-6bpw.gguf").items() if re.search(r"ffn_[^n]\w+.w", name)}
    assert "NVFP4" in picked <= {"NVFP4", "Q8_0"}
    others = {path.name for path in dist.iterdir() if path.suffix != ".gguf"}
    assert others == {"README.md", "manifest.json", "params", "template"}
    with monkeypatch.context() as patch:
        patch.setattr(Builder, "build", None)
        assert release(CALIBRATED + LADDER + 'general_description = "Better"')[0].outcome == "done"
    assert_commands_reproduce(dist, tmp_path, monkeypatch)


def test_a_map_asks_for_a_file_of_its_own(release, folder, tmp_path, monkeypatch):
    def with_second_layer_as(algorithm):
        layers = {"model.layers.0.mlp": {"quant_algo": "NVFP4"}, "model.layers.1.mlp": {"quant_algo": algorithm}}
        content = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
        (tmp_path / "map.json").write_text(json.dumps(content))

    keys = 'verify = "none"\ntypes = ["q8_0"]\nquantized_layers = "map.json"\n'
    with_second_layer_as("FP8")
    model, card = release(keys)
    assert model.outcome == "done", model.error
    assert [build.files for build in model.builds] == [["T-Q8_0.gguf"], ["T-mixed.gguf"]]
    assert "| `ffn_down`, `ffn_gate`, `ffn_up` | 0 | none |" in card and "nobody calibrated them" in card
    assert_commands_reproduce(tmp_path / "T-GGUF", tmp_path, monkeypatch)
    with_second_layer_as("W4A16_NVFP4")
    assert [build.found for build in release(keys, dry_run=True)[0].builds] == ["built", "missing"]


def test_a_share_is_not_passed_over_in_a_file_that_keeps_fp4(release, mixed):
    model, _ = release('types = ["auto", { type = "mxfp4", requantize = true }]\na4_share = 0', "mixed", dry_run=True)
    assert "auto has FP4 weights too" in model.error


def test_layers_are_given_as_ranges():
    names = [f"blk.{layer}.attn_q.weight" for layer in (10, 0, 1, 2, 7, 9)]
    assert by_role([*names, "output.weight"]) == {"attn_q": "0-2, 7, 9-10", "output": ""}


@pytest.mark.parametrize(
    ("settings", "producer"),
    [
        (None, None),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, "awq"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "autoround_version": "0.16.1"}, "auto-round 0.16.1"),
    ],
)
def test_the_producer_is_named(settings, producer, folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    assert producer_of(load(folder, SourceOptions())) == producer
