"""Calibration on an accelerator: on a stand-in for one, and on a real GPU where there is one."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gguf_tools import check
from hf2gguf import Error, calibrate, convert, verify
from hf2gguf.quantizing.on_device.layouts import LAYOUTS
from hf2gguf.running.devices import Device, open_device
from hf2gguf.text.chunks import BUILT_IN_TEXT as TEXT
from tests.support import families, ggufs, libllama, metrics, tiny

SAMPLE = {"chunks": 4, "context": 64, "threads": 1}
GPTQ = {"outtype": "q4_k_m", "calibrate": str(TEXT), **SAMPLE}
ONE_TYPE = GPTQ | {"outtype": "q4_k"}  # a mix depends on the number of experts
BUDGET = {"target_bpw": 6, "calibrate": str(TEXT), "transform": "auto", **SAMPLE}
MATRIX = {"text": str(TEXT), "process_output": True, **SAMPLE}
WITH_CHOLESKY = {"has_cholesky": True}
WIDE = {"hidden_size": 256, "intermediate_size": 768}


def on_stand_in(runs, folder):
    """Each run is a function, a source, options, and attributes of the device. It writes NAME.gguf in `folder`."""
    described = {
        name: {
            "function": function,
            "arguments": [str(source), str(folder / f"{name}.gguf")],
            "options": options,
            "backend": backend,
        }
        for name, (function, source, options, backend) in runs.items()
    }
    (folder / "runs.json").write_text(json.dumps(described))
    command = [sys.executable, "-m", "tests.support.on_stand_in", folder / "runs.json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-2000:]
    return {name: Counter(counts) for name, counts in json.loads(done.stdout).items()}


def correlated(folder, *kind, **config):
    tiny.build(folder, *kind, **config)
    mixing = torch.from_numpy(ggufs.random(256, 24) @ ggufs.random(24, 256, seed=1)) / 80

    def edit(tensors):
        tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] @ mixing
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})

    tiny.edit_tensors(folder, edit)
    return folder


def with_experts(folder, count, used):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": count, "num_experts_per_tok": used}
    return correlated(folder / f"{used} of {count}", "mixtral", **sizes)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    dense = correlated(folder / "dense", **WIDE)
    few, many, routed = (with_experts(folder, *counts) for counts in ((2, 2), (8, 8), (8, 2)))
    own_text, roomy = MATRIX | {"text": "self", "chunks": 1}, {"free_bytes": 64 << 30}
    runs = {
        "gptq": ("convert", dense, GPTQ, {}),
        "with cholesky": ("convert", dense, GPTQ, WITH_CHOLESKY),
        "more chunks": ("convert", dense, GPTQ | {"chunks": 16}, WITH_CHOLESKY),
        "budget": ("convert", dense, BUDGET, {}),
        "grid": ("convert", dense, GPTQ | {"tensor_types": {"ffn_down": "iq2_xs"}}, {}),
        "few experts": ("convert", few, ONE_TYPE, WITH_CHOLESKY | roomy),
        "many experts": ("convert", many, ONE_TYPE, WITH_CHOLESKY | roomy),
        "budget of experts": ("convert", routed, BUDGET, roomy),
        "matrix": ("calibrate", dense, MATRIX, {}),
        "own text": ("calibrate", dense, own_text, {}),
    }
    weight_bytes = (dense / "model.safetensors").stat().st_size
    return SimpleNamespace(runs=runs, counts=on_stand_in(runs, folder), folder=folder, weight_bytes=weight_bytes)


def assert_as_good_as_on_the_cpu(found, source, options, out):
    """The bytes differ, and so does the error of so small a model, by about a tenth."""
    convert(source, out, device="cpu", **options)
    expected = tiny.logits(source)
    theirs, ours = (metrics.distance(libllama.logits(path, tiny.TOKENS), expected) for path in (out, found))
    assert ours < 1.2 * theirs and check(found).passed


def assert_the_cpus_matrix(found, source, options, out, tolerance):
    calibrate(source, out, device="cpu", **options)
    assert max(it.relative_error for it in check(found, diff=out).diff.tensors) < tolerance


@pytest.mark.parametrize("name", ["gptq", "budget", "grid", "many experts"])
def test_a_file_is_as_good_as_the_cpus(name, ran, out):
    _, source, options, _ = ran.runs[name]
    assert_as_good_as_on_the_cpu(ran.folder / f"{name}.gguf", source, options, out)


def assert_the_cpus_budget(found, source, out):
    """The logits would show only which near-ties of the router happened to fall the other way."""
    convert(source, out, device="cpu", **BUDGET)
    assert len(ggufs.types(found).items() - ggufs.types(out).items()) <= 2
    assert verify(source, found, exact_only=True).files[0].problems == []


def test_a_budget_for_routed_experts_is_spent_as_on_the_cpu(ran, out):
    assert_the_cpus_budget(ran.folder / "budget of experts.gguf", ran.runs["budget of experts"][1], out)


@pytest.mark.parametrize("name", ["matrix", "own text"])
def test_a_matrix_is_the_cpus(name, ran, out):
    _, source, options, _ = ran.runs[name]
    assert_the_cpus_matrix(ran.folder / f"{name}.gguf", source, options, out, 2e-3)


def test_weights_go_up_in_16_bits_and_only_blocks_come_down(ran):
    """They go up once to be run, and once as the file orders them. This run measures no Fisher."""
    counts, source = ran.counts["many experts"], ran.runs["many experts"][1]
    assert counts["bytes up"] < 2.5 * (source / "model.safetensors").stat().st_size
    assert counts["bytes down"] < 1.5 * (ran.folder / "many experts.gguf").stat().st_size


def test_a_device_without_cholesky_gives_the_same_file(ran):
    assert (ran.folder / "gptq.gguf").read_bytes() == (ran.folder / "with cholesky.gguf").read_bytes()


def test_more_chunks_make_a_larger_batch_and_no_more_transfers(ran):
    few, many = ran.counts["with cholesky"], ran.counts["more chunks"]
    assert 0 < many["silu"] == few["silu"] and many["down"] <= few["down"]


def test_experts_are_factorized_and_rounded_together(ran):
    few, many = ran.counts["few experts"], ran.counts["many experts"]
    assert 0 < many["round_"] == few["round_"] and 0 < many["linalg_cholesky_ex"] == few["linalg_cholesky_ex"]


def test_a_model_that_fits_goes_up_once_for_all_the_tokens_that_it_generates(ran):
    assert ran.counts["own text"]["bytes up"] < 2 * ran.weight_bytes


@pytest.mark.sweep
def test_every_family_calibrates_there(tmp_path, out):
    sources = {name: families.build(name, tmp_path / str(number)) for number, name in enumerate(families.ROWS)}
    types = {name: {"outtype": "q8_0"} if families.is_encoder(name) else {"target_bpw": 11} for name in sources}
    options = {"calibrate": str(TEXT), "chunks": 2, "context": 32, "threads": 1}
    on_stand_in({name: ("convert", source, types[name] | options, {}) for name, source in sources.items()}, tmp_path)
    assert [name for name in sources if not check(tmp_path / f"{name}.gguf").passed] == []


@pytest.fixture
def gpu():
    if open_device("auto").is_host:
        pytest.skip("There is no GPU here: torch sees no CUDA, ROCm, XPU or MPS device")


@pytest.mark.gpu
def test_a_real_gpu_agrees_with_the_cpu(gpu, tmp_path, out):
    dense, found = correlated(tmp_path / "dense", **WIDE), tmp_path / "gpu.gguf"
    for source, options in (dense, GPTQ), (with_experts(tmp_path, 8, 8), ONE_TYPE), (dense, BUDGET):
        convert(source, found, **options)
        assert_as_good_as_on_the_cpu(found, source, options, out)
    convert(routed := with_experts(tmp_path, 8, 2), found, **BUDGET)
    assert_the_cpus_budget(found, routed, out)
    assert calibrate(dense, found, **MATRIX).device != "cpu"
    assert_the_cpus_matrix(found, dense, MATRIX, out, 0.01)
    assert calibrate(dense, found, **MATRIX | {"text": "self"}).chunks == SAMPLE["chunks"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [kind.name.lower() for kind in LAYOUTS])
def test_cuda_graphs_change_no_byte(kind, gpu, tmp_path, out, monkeypatch):
    source, options = with_experts(tmp_path, 8, 2), GPTQ | {"outtype": kind}
    convert(source, replayed := tmp_path / "replayed.gguf", **options)
    monkeypatch.setattr(Device, "_graphs", None)
    convert(source, out, **options)
    assert replayed.read_bytes() == out.read_bytes()


def test_directml_is_refused_with_what_works():
    with pytest.raises(Error, match=r"torch 2\.4.*ROCm.*Vulkan"):
        open_device("directml")
