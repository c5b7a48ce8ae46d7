"""gguf-verify on projectors and MTP heads."""

import json

import pytest

from gguf_tools import requantize
from hf2gguf import convert, verify
from hf2gguf.projectors import idefics3
from support import families, ggufs, projectors, tiny
from support.commands import conforming, run


@pytest.fixture
def model(tmp_path):
    return projectors.build("idefics3", tmp_path)


@pytest.mark.parametrize("name", projectors.sample("idefics3"))
def test_a_right_projector_passes_against_the_checkpoint_and_against_a_file(name, tmp_path):
    folder = projectors.build(name, tmp_path)
    floats, coarse = (
        it.output for it in convert(folder, tmp_path / "{ftype}.gguf", mmproj=True, outtype=["f32", "q8_0"])
    )
    exact, rounded = verify(folder, [floats, coarse]).files
    assert exact.problems == rounded.problems == [] and exact.embedding_error < 5e-3
    assert verify(floats, coarse).passed


def test_a_changed_tensor_or_key_fails_by_name(model, tmp_path, out):
    convert(model, out, mmproj=True)
    lacking, other_mean = tmp_path / "lacking.gguf", tmp_path / "other.gguf"
    ggufs.without(out, lacking, "v.blk.0.attn_q.bias")
    requantize(out, other_mean, override_kv={"clip.vision.attention.layer_norm_epsilon": 0.001})
    first, second = verify(model, [lacking, other_mean]).files
    assert (first.passed, first.suspects) == (False, ["v.blk.0.attn_q.bias"])
    assert (second.passed, second.suspects) == (False, ["clip.vision.attention.layer_norm_epsilon"])


def test_a_fault_of_our_own_mapping_is_seen_by_running(model, out, monkeypatch):
    monkeypatch.setattr(idefics3.Projector, "set_activation", lambda self, name: self.set({"use_silu": True}))
    convert(model, out, mmproj=True)
    (verdict,) = verify(model, out).files
    assert verdict.suspects == [] and "The embeddings' relative error is" in verdict.problems[0]


@pytest.mark.sweep
def test_the_command_takes_a_model_and_the_peers_projector_together(model, peer, out):
    convert(model, out)
    done = run("gguf-verify", model, peer(model, "--mmproj", "--outtype", "f16"), out, "--json")
    projector, text = conforming(json.loads(done.stdout), "verify")["files"]
    assert projector["embedding_error"] < 5e-3 and text["divergence"]["mean_kld"] < 1e-3


def test_an_mtp_head_is_compared_and_said_not_to_have_run(tmp_path, out):
    folder = families.build("qwen3_5_text", tmp_path)
    families.add_mtp("qwen3_5_text", folder)
    tiny.edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    convert(folder, out, mtp=True, outtype="q8_0")
    norm = next(name for name in ggufs.types(out) if name.endswith("nextn.enorm.weight"))
    ggufs.without(out, tmp_path / "lacking.gguf", norm)
    right, wrong = verify(folder, [out, tmp_path / "lacking.gguf"]).files
    assert right.passed and "does not run by itself" in right.warnings[0]
    assert wrong.suspects == [norm]
