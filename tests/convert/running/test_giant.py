"""What lets models that fit no memory be calibrated and verified."""

import json
import logging
import signal
import sys
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch

from gguf_tools import check, requantize
from hf2gguf import Error, calibrate, convert, publish, verify
from hf2gguf.measuring.hessians import Hessian
from hf2gguf.opening.mapped import open_model
from hf2gguf.quantizing import gptq
from hf2gguf.reports import FileVerdict
from hf2gguf.running.devices import open_device
from hf2gguf.running.parameters import Parameter
from hf2gguf.running.resume_state import ResumeState
from hf2gguf.running.runner import LayerRunner
from hf2gguf.running.sites import sites_of
from hf2gguf.running.skeleton import empty_model
from hf2gguf.text.chunks import BUILT_IN_TEXT as TEXT
from hf2gguf.verifying import llama
from tests.support import families, ggufs, metrics, tiny
from tests.support.commands import conforming, run

SAMPLE = {"chunks": 3, "context": 32, "threads": 1}
MOST_STOPS = 8


class Census:
    """Counts how many of some objects are alive at once."""

    def __init__(self):
        self.alive, self.most = [], 0

    def add(self, thing):
        self.alive = [*(each for each in self.alive if each() is not None), weakref.ref(thing)]
        self.most = max(self.most, len(self.alive))
        return thing


@pytest.mark.parametrize("name", families.sample("gpt_oss", "llama4_text", "dbrx"))
def test_no_stack_is_read_whole_and_logits_come_in_pieces(name, tmp_path, monkeypatch):
    folder, whole, read = families.build(name, tmp_path), [], Parameter.read
    monkeypatch.setattr(Parameter, "read", lambda self: whole.append(self) or read(self))
    monkeypatch.setattr("hf2gguf.text.chunks._LOGITS_AT_ONCE", 5000)
    model = open_model(folder)
    runner = LayerRunner(model.source, open_device("cpu"))
    (pieces,) = map(list, runner.outputs_in_pieces([torch.tensor([tiny.TOKENS])]))
    assert families.is_encoder(name) or (
        len(pieces) > 1 and all(it.numel() <= 5000 or it.shape[1] == 1 for it in pieces)
    )
    assert metrics.distance(torch.cat(pieces, 1)[0].numpy(), families.expected(name, folder)) < 2e-5
    stacks = [site.parameter for key, site in sites_of(model.tensors, runner.parameters).items() if "_exps." in key]
    assert whole and not [stack for stack in stacks if runner.parameters[stack] in whole]


def test_a_model_is_built_whose_experts_no_machine_could_hold(tmp_path):
    source = open_model(families.build("mixtral", tmp_path)).source
    model = empty_model(replace(source, config={**source.config, "intermediate_size": 1 << 40}))
    assert model.model.layers[0].mlp.experts.down_proj.shape[-1] == 1 << 40


def test_experts_and_their_hessians_are_held_a_few_at_a_time(tmp_path, out, monkeypatch):
    folder = tiny.build(tmp_path / "model", "mixtral", num_local_experts=24, intermediate_size=32, hidden_size=64)
    matrices, hessians, reads = Census(), Census(), Counter()
    read, add = Parameter.read_expert, Hessian.add

    def counted(self, expert):
        reads[id(self), expert] += 1
        return matrices.add(read(self, expert))

    monkeypatch.setattr(Parameter, "read_expert", counted)
    monkeypatch.setattr(Hessian, "add", lambda self, rows: add(self if self.count else hessians.add(self), rows))
    convert(folder, out, outtype="q4_0", calibrate=TEXT, device="cpu", **SAMPLE)
    assert len(reads) > 48 and set(reads.values()) == {1}
    assert hessians.most <= 7  # two of attention, the router's, two of an expert, and the last factorized one or two
    convert(folder, out, target_bpw=7, device="cpu", **SAMPLE)  # the backward pass must not hold them either
    assert matrices.most <= 6  # two for each of: this expert, the next, and one that was read in vain


class Stop(Exception):
    pass


def calibrated(kind, folder, path, **options):
    if kind == "matrix":
        calibrate(folder, path, text=TEXT, process_output=True, **SAMPLE | options)
    else:
        types = {"target_bpw": 11} if kind == "budget" else {"outtype": "nvfp4" if kind == "nvfp4" else "q8_0"}
        convert(folder, path, calibrate=TEXT, **types, **SAMPLE | options)
    return path.read_bytes()


@pytest.fixture(autouse=True)
def one_chunk_in_a_batch(monkeypatch):
    """So that so short a text has several batches to stop between."""
    monkeypatch.setattr("hf2gguf.running.batching._MOST_TOKENS", SAMPLE["context"])


def stop_before_each_record(monkeypatch, step=""):
    """Each run makes one record, and does the work of the next in vain. With `step`, only that step's count."""
    advance, calls = ResumeState.advance, []

    def stopping(self, *arguments):
        calls.extend([None] if self._data.name.startswith(step) else [])
        if len(calls) == 2:
            calls.clear()
            raise Stop
        advance(self, *arguments)

    monkeypatch.setattr(ResumeState, "advance", stopping)


def resumed_at_every_step(kind, folder, tmp_path, monkeypatch):
    expected = calibrated(kind, folder, tmp_path / "whole.gguf")
    for stops in range(MOST_STOPS + 1):
        try:
            with monkeypatch.context() as patch:  # `undo` would give the last run other batches too
                if stops < MOST_STOPS:
                    stop_before_each_record(patch)
                assert calibrated(kind, folder, tmp_path / "resumed.gguf", resume=True) == expected
        except Stop:
            continue
        assert not list(tmp_path.glob(".*"))
        return stops
    raise AssertionError("The last run is never stopped")


def test_input_scales_and_tags_outlast_a_resume(tmp_path, monkeypatch):
    assert resumed_at_every_step("nvfp4", families.build("qwen3_moe", tmp_path), tmp_path, monkeypatch)


@pytest.mark.parametrize("name", families.sample("qwen3_moe"))
def test_every_family_resumes_its_matrix(name, tmp_path, monkeypatch):
    folder = families.build(name, tmp_path)
    layers = len(LayerRunner(open_model(folder).source, open_device("cpu")).model.layers)
    assert resumed_at_every_step("matrix", folder, tmp_path, monkeypatch) == min(layers - 1, MOST_STOPS)


@pytest.mark.parametrize(
    ("kind", "name", "how"),
    [
        ("budget", "mixtral", "from its stored activations"),
        ("gptq", "mixtral", "from its stored activations"),
        pytest.param("gptq", "t5", "passes the layers before it again", marks=pytest.mark.sweep),
    ],
)
def test_a_conversion_resumes(kind, name, how, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    assert resumed_at_every_step(kind, families.build(name, tmp_path), tmp_path, monkeypatch)
    assert how in caplog.text and ("Resuming after chunk 2" in caplog.text) == (kind == "budget")


@pytest.mark.parametrize("harm", ["gptq.data", "gptq.resume_state", "gptq.0.1", None])
def test_damaged_work_is_done_again_and_sound_work_is_not(harm, clean, tmp_path, out, monkeypatch):
    expected = calibrated("gptq", clean, tmp_path / "whole.gguf")
    with monkeypatch.context() as patch, pytest.raises(Stop):
        stop_before_each_record(patch, "gptq")
        calibrated("gptq", clean, out, resume=True)
    if harm:
        (path,) = out.parent.glob(f".*/{harm}")
        path.write_bytes(path.read_bytes()[:100])
    names, encoded = [], gptq.GptqQuantizer
    monkeypatch.setattr(gptq, "GptqQuantizer", lambda it, *rest: names.append(it.name) or encoded(it, *rest))
    assert calibrated("gptq", clean, out, resume=True) == expected
    assert ("blk.0.attn_q.weight" in names) == (harm in ("gptq.data", "gptq.resume_state"))


@pytest.mark.parametrize(("kind", "step"), [("gptq", "gptq"), ("matrix", "importance"), ("budget", "fisher")])
def test_saved_results_that_keep_their_size_are_not_trusted(kind, step, clean, tmp_path, out, monkeypatch, caplog):
    expected = calibrated(kind, clean, tmp_path / "whole.gguf")
    with monkeypatch.context() as patch, pytest.raises(Stop):
        stop_before_each_record(patch, step)
        calibrated(kind, clean, out, resume=True)
    (path,) = out.parent.glob(f".*/{step}.data")
    path.write_bytes(bytes(path.stat().st_size))
    assert calibrated(kind, clean, out, resume=True) == expected and "Starting a step afresh" in caplog.text


def test_a_run_with_other_batches_resumes(clean, tmp_path, out, monkeypatch):
    """As it has on another device."""
    with monkeypatch.context() as patch, pytest.raises(Stop):
        stop_before_each_record(patch)
        calibrated("matrix", clean, out, resume=True, device="cpu")
    monkeypatch.undo()
    calibrated("matrix", clean, out, resume=True, device="cpu")
    calibrated("matrix", clean, whole := tmp_path / "whole.gguf", device="cpu")
    assert max(it.relative_error for it in check(out, diff=whole).diff.tensors) < 1e-5


def test_layers_that_are_passed_again_take_the_same_matmuls(clean, tmp_path, out, monkeypatch):
    """On any machine, these stand for TF32 or 16-bit integers."""
    monkeypatch.setattr("hf2gguf.running.matmuls.product", lambda left, right: (left @ right).half().float())
    monkeypatch.setattr(ResumeState, "last_result", lambda *_: None)
    expected = calibrated("matrix", clean, tmp_path / "whole.gguf")
    with monkeypatch.context() as patch, pytest.raises(Stop):
        stop_before_each_record(patch)
        calibrated("matrix", clean, out, resume=True)
    assert calibrated("matrix", clean, out, resume=True) == expected


KILLED = """
import importlib, os, signal, sys
from hf2gguf.running.resume_state import ResumeState
keep = ResumeState.keep_result
def dying(self, layer, batch, result):
    if (layer, batch) == (2, 0):
        os.kill(os.getpid(), signal.SIGKILL)
    keep(self, layer, batch, result)
ResumeState.keep_result = dying
importlib.import_module(sys.argv[1]).main(sys.argv[2:])
"""


@pytest.mark.sweep
@pytest.mark.parametrize("command", ["hf2gguf", "gguf-calibrate", "gguf-publish"])
def test_a_killed_command_resumes(command, tmp_path):
    folder = tiny.build(tmp_path / "model", "mixtral", num_hidden_layers=4)
    entry = {"source": "model", "name": "M", "types": ["q4_0"], "calibrate": str(TEXT), "chunks": 2, "verify": "none"}
    recipe = recipe_of(tmp_path, entry)

    def arguments(place):
        place.mkdir(exist_ok=True)
        return {
            "hf2gguf": [folder, place / "m.gguf", "--target-bpw", 7, "--calibrate", TEXT, "--chunks", 2, "--resume"],
            "gguf-calibrate": [folder, "-o", place / "m.gguf", "--text", TEXT, "--chunks", 2, "--resume"],
            "gguf-publish": [recipe, "--out", place, "--no-upload"],
        }[command] + ["--threads", 1]

    module = {"hf2gguf": "convert"}.get(command, command.removeprefix("gguf-"))
    run(sys.executable, "-c", KILLED, f"hf2gguf.cli.{module}", *arguments(tmp_path / "a"), code=-signal.SIGKILL)
    assert "Resuming after layer 2, from" in run(command, *arguments(tmp_path / "a"), "--verbose").stderr
    run(command, *arguments(tmp_path / "b"))
    (resumed,), (whole,) = ((tmp_path / place).rglob("*.gguf") for place in "ab")
    assert resumed.read_bytes() == whole.read_bytes()


def test_other_text_starts_a_matrix_afresh(clean, tmp_path, out, monkeypatch, caplog):
    (text := tmp_path / "text.txt").write_bytes(TEXT.read_bytes())
    with monkeypatch.context() as patch, pytest.raises(Stop):
        stop_before_each_record(patch)
        calibrate(clean, out, text=text, resume=True, **SAMPLE)
    text.write_bytes(b"Other words. " + TEXT.read_bytes())
    calibrate(clean, out, text=text, resume=True, **SAMPLE)
    calibrate(clean, whole := tmp_path / "whole.gguf", text=text, **SAMPLE)
    assert "afresh" in caplog.text and out.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(
    "name", families.sample("qwen3_next", among=["llama", "qwen3_next", "gemma4_text moe", "deepseek_v4", "t5"])
)
def test_llama_cpp_gives_the_same_in_pieces(name, tmp_path, out, monkeypatch):
    convert(families.build(name, tmp_path), out, outtype="f32")
    work, saved = llama.Run(out, [list(tiny.TOKENS)], is_encoder=False, threads=1), [tmp_path / "0.npy"]
    llama.record(work, saved)
    monkeypatch.setattr("hf2gguf.text.chunks._LOGITS_AT_ONCE", 5000)
    divergences, _, added_losses = llama.compare(work, saved).T
    assert len(divergences) == len(tiny.TOKENS) - 1 and divergences.max() < 1e-4 and abs(added_losses).max() < 0.02


def test_the_exact_checks_run_nothing_and_find_faults(clean, tmp_path, out, monkeypatch):
    convert(clean, out, outtype="q8_0")
    lacking = ggufs.without(out, tmp_path / "lacking.gguf", "blk.1.ffn_up.weight")
    wrong = requantize(out, tmp_path / "wrong.gguf", override_kv={"tokenizer.ggml.pre": "gpt-2"}).output
    monkeypatch.setattr(LayerRunner, "__init__", None)
    monkeypatch.setattr(llama, "compare", None)
    report = verify(clean, [out, lacking, wrong], exact_only=True)
    assert conforming(report.model_dump(mode="json"), "verify")["exact_only"] and not report.tokens
    assert [(it.passed, it.divergence) for it in report.files] == [(True, None), (False, None), (False, None)]
    assert "blk.1.ffn_up.weight" in report.files[1].suspects and "tokenizer.ggml.pre" in report.files[2].suspects
    with pytest.raises(Error, match="--exact-only runs no text"):
        verify(clean, out, exact_only=True, max_kld=1)


@pytest.mark.sweep
def test_the_command_says_that_it_ran_nothing(clean, out):
    convert(clean, out)
    assert run("gguf-verify", out, out, "--exact-only").stdout.startswith("Exact checks only")


def recipe_of(tmp_path, entry):
    path = tmp_path / "recipe.toml"
    path.write_text("[[model]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in entry.items()))
    return path


def published(source, tmp_path, **keys):
    recipe = recipe_of(tmp_path, {"source": str(source), "name": "M", "types": ["q8_0"], **keys})
    return publish(recipe, tmp_path, upload=False).models[0]


def test_the_manifest_and_the_card_say_how_files_were_verified(clean, tmp_path):
    for how, checks, words in [("none", [], "Not verified"), ("exact", ["gguf-verify --exact-only"], "Exact checks")]:
        assert published(clean, tmp_path, verify=how).outcome == "done"
        manifest = conforming(json.loads((tmp_path / "M-GGUF/manifest.json").read_text()), "manifest")
        assert manifest["builds"][0]["checks"] == ["gguf-check", *checks]
        assert words in (tmp_path / "M-GGUF/README.md").read_text()
    with pytest.raises(Error, match="max_kld needs the files to be run"):
        published(clean, tmp_path, verify="exact", max_kld=0.1)


@pytest.mark.parametrize(
    ("first", "problem", "then", "outcome"),
    [
        ("full", "llama.cpp cannot run the file: it crashed with signal 9.", "exact", "done"),
        ("full", "The mean KL divergence is 3.", "exact", "check failed"),
        ("exact", "output.weight is not the source's.", "none", "check failed"),
    ],
)
def test_asking_for_less_hides_no_known_fault(first, problem, then, outcome, clean, tmp_path, monkeypatch):
    for how, problems in ((first, [problem]), (then, [])):
        verdict = FileVerdict(
            file="",
            passed=not problems,
            problems=problems,
            suspects=[],
            warnings=[],
            size_bytes=0,
            could_not_run=outcome == "done" and bool(problems),
        )
        monkeypatch.setattr("hf2gguf.publishing.checks.verify_group", lambda *_, verdict=verdict: [verdict])
        model = published(clean, tmp_path, verify=how)
    assert model.outcome == outcome
