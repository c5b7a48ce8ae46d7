"""MTP heads as llama.cpp drafts with them, and the parts of a model that it takes from a second file."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gguf_tools import check, requantize
from gguf_tools.runtimes import architectures
from hf2gguf import Error, convert, verify
from hf2gguf.text.chunks import BUILT_IN_TEXT
from tests.support import drafting, families, ggufs, metrics, mtp_heads, packers, tiny
from tests.support.commands import LLAMA_CPP, run, tool
from tests.support.families import ROWS, xing4

WITH_MTP = [name for name, row in ROWS.items() if row.mtp and row.mtp.is_written]
# Those of llama.cpp's architectures with an MTP graph that we convert.
DRAFTING = {
    *("cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe", "glm5-next", "hy_v3", "mellum"),
    *("mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp", "step35", "bailingmoe3", "xing4_0"),
}


def with_mtp(name, tmp_path):
    """Its input projection is made small, or else the residual stream would drown all that the layer adds."""
    folder = families.build(name, tmp_path)
    torch.manual_seed(0)
    families.add_mtp(name, folder)
    is_projection = re.compile(r"eh_proj|mtp\.fc").search
    tiny.edit_tensors(folder, lambda it: it | {key: it[key] / 64 for key in it if is_projection(key)})
    return folder


def inputs_for(name):
    """llama.cpp's MTP layer attends to every token in these, and transformers' only within a window or a top-k."""
    tokens = tiny.TOKENS[: {"cohere2_moe": 12, "deepseek_v32": 32, "glm_moe_dsa": 32}.get(name)]
    return tokens, ggufs.random(len(tokens), 128 * ROWS[name].settings.get("hc_count", 1))


def test_every_architecture_of_ours_with_an_mtp_graph_is_listed():
    names = dict(re.findall(r'\{ LLM_ARCH_(\w+),\s*"([^"]+)"', (LLAMA_CPP / "src/llama-arch.cpp").read_text()))
    classes = re.findall(r"case LLM_ARCH_(\w+):\s*return new (\w+)", (LLAMA_CPP / "src/llama-model.cpp").read_text())
    graphs = "".join(path.read_text() for path in (LLAMA_CPP / "src/models").glob("*.cpp"))
    ours = {key: name for key, name in names.items() if name.replace("-", "_") in architectures._recorded()}
    assert {ours[key] for key, model in classes if key in ours and f"{model}::graph_mtp" in graphs} == DRAFTING
    assert {name for name in ours.values() if architectures.architecture_named(name).runs_mtp} == DRAFTING


@pytest.mark.sweep
def test_each_of_them_is_tested(tmp_path, out):
    folders = [families.build(name, tmp_path.with_name(f"{tmp_path.name}-{at}")) for at, name in enumerate(WITH_MTP)]
    tested_apart = {"deepseek4", "xing4_0"}
    assert {convert(folder, out, dry_run=True).architecture for folder in folders} | tested_apart == DRAFTING


@pytest.mark.parametrize("name", families.sample("deepseek_v3", "qwen3_5_text", among=WITH_MTP))
def test_llama_cpp_drafts_as_transformers_does(name, tmp_path, out):
    folder, inputs = with_mtp(name, tmp_path), inputs_for(name)
    expected = mtp_heads.logits(name, folder, *inputs)
    for layout in ({}, {"fuse_qkv": True, "fuse_gate_up_exps": True}, {"mtp": True}):
        convert(folder, out, outtype="f32", **layout)
        assert metrics.distance(drafting.mtp_logits(out, *inputs), expected) < families.limit(name), layout
        assert check(out).problems == []
    assert not [tensor for tensor in ggufs.types(out) if tensor.startswith("blk.0.")]

    # NVFP4 has an error of 0.1 in each matrix. A global scale that is not applied is a factor of hundreds.
    for kind, limit in (("q8_0", 0.05), ("nvfp4", 0.4)):
        report = requantize(out, small := tmp_path / "small.gguf", type=kind)
        assert report.size_bytes < out.stat().st_size / 2 and check(small).problems == []
        assert metrics.typical_distance(drafting.mtp_logits(small, *inputs), expected) < limit, kind


@pytest.mark.parametrize("name", families.sample("qwen3_5_text", among=WITH_MTP))
def test_the_head_of_a_packed_model(name, tmp_path, out):
    folder, inputs = with_mtp(name, tmp_path), inputs_for(name)
    twin = packers.quantize(folder, packers.PACKERS["nvfp4"])
    convert(twin, out, outtype="f32", mtp=True)
    expected = drafting.mtp_logits(out, *inputs)
    convert(folder, out, mtp=True)
    assert metrics.typical_distance(drafting.mtp_logits(out, *inputs), expected) < 0.05 and check(out).problems == []


@pytest.mark.parametrize("name", families.sample("qwen3_5_text", among=[name for name in ROWS if ROWS[name].mtp]))
def test_no_mtp_gives_the_file_of_a_checkpoint_without_them(name, tmp_path, out):
    folder = families.build(name, tmp_path)
    convert(folder, plain := tmp_path / "plain.gguf")
    families.add_mtp(name, folder)
    assert "MTP" not in str(convert(folder, out, no_mtp=True).warnings)
    assert out.read_bytes() == plain.read_bytes()


@pytest.mark.sweep
def test_xing4s_head_is_that_of_the_deepseek_v3_that_it_is_made_from(tmp_path, out):
    folder, inputs = with_mtp("deepseek_v3", tmp_path), inputs_for("deepseek_v3")
    expected = mtp_heads.logits("deepseek_v3", folder, *inputs)
    xing4.from_deepseek_v3(folder, num_nextn_predict_layers=1)
    for layout in ({}, {"mtp": True}):
        assert convert(folder, out, outtype="f32", **layout).architecture == "xing4_0" and check(out).problems == []
        assert metrics.distance(drafting.mtp_logits(out, *inputs), expected) < families.limit("deepseek_v3"), layout


@pytest.mark.sweep
def test_deepseek_v4s_head(tmp_path, out):
    folder = tiny.build(tmp_path / "model", "deepseek_v4", **ROWS["deepseek_v4"].settings | {"num_hash_layers": 0})
    model, states = tiny.load(folder), ggufs.random(len(tiny.TOKENS), 4 * 128)
    own = {name: torch.tensor(ggufs.random(128, 128, seed=at)) / 64 for at, name in enumerate(["e_proj", "h_proj"])}
    own |= {name: torch.tensor(ggufs.random(128, seed=at)) for at, name in enumerate(["enorm", "hnorm", "norm"])}
    copies = {
        re.sub(
            r"^(model\.)?(layers\.0\.|hc_head\.hc_)", lambda it: "mtp.0." + "hc_head_" * ("hc_" in it[0]), name
        ): tensor / 2
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    added = {name: it for name, it in copies.items() if name.startswith("mtp.")}
    added |= {f"mtp.0.{name.rpartition('.')[2]}": it for name, it in copies.items() if "hc_head_" in name}
    tiny.edit_tensors(folder, lambda it: it | added | {f"mtp.0.{name}.weight": own[name] for name in own})

    def normed(name, values):
        return torch.nn.functional.rms_norm(values, (128,), own[name], model.config.rms_norm_eps)

    with torch.no_grad():
        tokens, streams = torch.tensor([tiny.TOKENS]), torch.tensor(states).reshape(1, -1, 4, 128)
        embeddings = normed("enorm", model.model.embed_tokens(tokens)) @ own["e_proj"].T
        inputs = embeddings[:, :, None] + normed("hnorm", streams) @ own["h_proj"].T
        outputs = mtp_heads.through(model, mtp_heads.halve(model.model.layers[0]), tokens, inputs)
        expected = model.lm_head(normed("norm", mtp_heads.halve(model.model.hc_head)(outputs)))[0].numpy()
    assert "Write it with --mtp" in str(convert(folder, out).warnings)
    convert(folder, out, outtype="f32", mtp=True)
    assert metrics.distance(drafting.mtp_logits(out, tiny.TOKENS, states), expected) < metrics.FLOAT_LIMIT
    requantize(out, small := tmp_path / "small.gguf", type="q8_0")
    assert metrics.typical_distance(drafting.mtp_logits(small, tiny.TOKENS, states), expected) < 0.05
    assert check(out).problems == check(small).problems == []


@pytest.mark.sweep
def test_an_old_build_loads_a_deepseek_only_with_no_mtp_and_the_report_says_so(tmp_path, out):
    folder = with_mtp("deepseek_v3", tmp_path)
    load = ("llama-bench", "-m", out, "-p", 4, "-n", 0, "-r", 1, "-t", 1)
    assert "--no-mtp" in convert(folder, out).runtime_requirements[0]
    with pytest.raises(AssertionError, match="failed to load model"):
        tool(*load)
    assert convert(folder, out, no_mtp=True).runtime_requirements == []
    tool(*load)


@pytest.mark.sweep
def test_gguf_verify_passes_a_file_with_no_mtp(tmp_path, out):
    folder = with_mtp("qwen3_5_text", tmp_path)
    run("hf2gguf", folder, out, "--no-nextn")
    assert not [name for name in ggufs.types(out) if "nextn" in name]
    assert verify(folder, out, chunks=1, context=64).passed


@pytest.mark.parametrize(
    "name", families.sample("gemma4_text", among=["gemma4_text", "gemma3n_text", "qwen4_exp_text"])
)
def test_the_per_layer_table_in_a_file_of_its_own(name, tmp_path, out):
    folder, table, rest = families.build(name, tmp_path), tmp_path / "table.gguf", tmp_path / "rest.gguf"
    convert(folder, out, outtype="f32")
    convert(folder, table, outtype="f32", ple_only=True)
    convert(folder, rest, outtype="f32", no_ple=True)
    assert list(ggufs.types(table)) == ["per_layer_token_embd.weight"]
    assert ggufs.types(rest).keys() == ggufs.types(out).keys() - ggufs.types(table).keys()
    expected = drafting.with_shards([out], tiny.TOKENS)
    assert np.array_equal(drafting.with_shards([rest, table], tiny.TOKENS), expected)

    requantize(table, small_table := tmp_path / "small-table.gguf", type="q8_0", include=["per_layer_token_embd"])
    requantize(rest, small := tmp_path / "small.gguf", type="q8_0")
    assert ggufs.types(small_table) == {"per_layer_token_embd.weight": "Q8_0"}
    assert metrics.typical_distance(drafting.with_shards([small, small_table], tiny.TOKENS), expected) < 0.1
    assert [check(path).problems for path in (table, rest, small, small_table)] == [[]] * 4


def test_each_part_has_a_name_of_its_own(tmp_path):
    folder = with_mtp("qwen4_exp_text", tmp_path).rename(tmp_path / "Acme")
    names = {
        "mtp": "mtp-Acme-F16.gguf",
        "no_mtp": r"Acme-[\d.]+[KM]-F16.gguf",
        "ple_only": r"ple-Acme-[\d.]+K-F16.gguf",
        "no_ple": r"no-ple-Acme-[\d.]+[KM]-F16.gguf",
    }
    for flag, name in names.items():
        assert re.fullmatch(name, Path(convert(folder, dry_run=True, **{flag: True}).output).name)
    assert convert(folder, tmp_path / "given.gguf", dry_run=True, mtp=True).output == str(tmp_path / "given.gguf")


def test_refusals(clean, tmp_path, out):
    folder = families.build("qwen3_5_text", tmp_path)
    refusals = [
        (clean, {"mtp": True}, "llama architecture has no MTP head"),
        (folder, {"mtp": True}, "has no MTP layers"),
        (clean, {"ple_only": True}, "no per-layer embedding table"),
        (clean, {"no_ple": True}, "no per-layer embedding table"),
        (folder, {"mtp": True, "no_mtp": True}, "Give one in each run"),
        (folder, {"ple_only": True, "no_ple": True}, "Give one in each run"),
        (folder, {"mtp": True, "vocab_only": True}, "Leave out --vocab-only"),
        (folder, {"ple_only": True, "no_tensor_first_split": True}, "split flags"),
    ]
    for source, options, message in refusals:
        with pytest.raises(Error, match=message):
            convert(source, out, **options)
    families.add_mtp("qwen3_5_text", folder)
    with pytest.raises(Error, match="runs by itself"):
        convert(folder, out, outtype="q4_0", mtp=True, calibrate=BUILT_IN_TEXT)
    tiny.edit_tensors(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(3, 3)})
    with pytest.raises(Error, match=r"mtp\.fc"):
        convert(folder, out, mtp=True)
    assert not out.exists()
