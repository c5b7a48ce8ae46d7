import os
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

from gguf_tools import requantize
from gguf_tools.container.reader import read_gguf
from gguf_tools.planning.plan import Plan, kept
from gguf_tools.tensors.from_gguf import sources_of
from gguf_tools.writing.write_plan import write_plans
from hf2gguf import convert, verify
from hf2gguf.verifying import templates
from hf2gguf.verifying.runtime import RuntimeFailure, in_child
from support import families, ggufs, tiny
from support.commands import SMOL, run, run_json

QUICK = {"chunks": 1, "context": 128, "threads": 1}


def without(source, target, *names):
    file = read_gguf(source)
    metadata = {key: value for key, value in file.header.metadata.items() if key not in names}
    write_plans(
        [{target: Plan(metadata, [kept(name, it) for name, it in sources_of(file).items() if name not in names])}]
    )
    return target


@pytest.mark.parametrize("name", ["llama", "gemma4_text moe", "deepseek_v3", "qwen3_next", "phi3", "smollm3", "bert"])
def test_right_files_pass(name, tmp_path):
    folder = families.build(name, tmp_path)
    files = [it.output for it in convert(folder, tmp_path / "{ftype}.gguf", outtype=["bf16", "q8_0", "q4_0", "nvfp4"])]
    assert [it.problems for it in verify(folder, files, **QUICK).files] == [[]] * 4


def test_a_real_model(tmp_path):
    files = [it.output for it in convert(SMOL, tmp_path / "{ftype}.gguf", outtype=["bf16", "q8_0", "q4_0"])]
    flags = ["--chunks", 1, "--context", 256, "--plot", tmp_path / "plot.png"]
    report = run_json("gguf-verify", SMOL, *files, *flags, schema="verify")
    exact, near, far = (it["divergence"] for it in report["files"])
    assert exact["mean_kld"] < near["mean_kld"] < far["mean_kld"] < far["p99_kld"]
    assert exact["top1_agreement"] > 0.95 > far["top1_agreement"] and far["perplexity_ratio"] > 1.02
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_faults_fail_and_are_named(tmp_path, monkeypatch):
    folder = families.build("llama", tmp_path)
    convert(folder, right := tmp_path / "right.gguf", outtype="q4_0")
    keys = {
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.eos_token_id": 5,
        "tokenizer.chat_template": "{{ cycler.__init__.__globals__ }}",
        "llama.attention.head_count": 3,
        "llama.attention.layer_norm_rms_epsilon": 50.0,
    }
    files = {key: requantize(right, tmp_path / f"{key}.gguf", override_kv={key: it}).output for key, it in keys.items()}
    files["rope_freqs.weight"] = without(right, tmp_path / "rope.gguf", "rope_freqs.weight")
    with monkeypatch.context() as patch:
        patch.setattr("hf2gguf.mapping.blocks.attention.paired_order", lambda heads, size: np.arange(heads * size))
        files["attn_q.weight"] = convert(folder, tmp_path / "unpermuted.gguf", outtype="q4_0").output
    good, *bad = verify(folder, [right, *files.values()], max_kld=0.1, **QUICK).files
    assert good.passed
    for culprit, verdict in zip(files, bad, strict=True):
        assert not verdict.passed and culprit in " ".join(verdict.problems + verdict.suspects)
    assert "SecurityError" in bad[2].problems[0] and "llama.cpp cannot run" in bad[3].problems[0]
    assert bad[-1].divergence.mean_kld > 2 * good.divergence.mean_kld


def test_the_default_limit_does_not_stretch_to_a_wrong_key(clean, tmp_path):
    convert(
        clean,
        wrong := tmp_path / "wrong.gguf",
        outtype="q8_0",
        override_kv={"llama.attention.layer_norm_rms_epsilon": 1.0},
    )
    (verdict,) = verify(clean, wrong, **QUICK).files
    assert "over the limit" in verdict.problems[0] and "epsilon" in verdict.suspects[0]


def test_dropped_yarn_and_a_gguf_source(tmp_path):
    convert(families.build("qwen3", tmp_path), right := tmp_path / "right.gguf")
    wrong = without(right, tmp_path / "wrong.gguf", "qwen3.rope.scaling.type", "qwen3.rope.scaling.factor")
    shown = run("gguf-verify", right, wrong, right, "--chunks", 1, code=3).stdout
    assert (
        "rope.scaling.factor is missing" in shown
        and "over the limit" in shown
        and "right.gguf (" in shown
        and ": passed" in shown
    )


def test_one_scale_off_by_half(mixed, tmp_path):
    convert(mixed, right := tmp_path / "right.gguf")
    scale = ggufs.values(right, "blk.1.ffn_down.scale")
    (wrong := tmp_path / "wrong.gguf").write_bytes(right.read_bytes().replace(scale.tobytes(), (scale / 2).tobytes()))
    good, bad = verify(mixed, [right, wrong], **QUICK).files
    assert good.passed and "blk.1.ffn_down.weight is not the source's: it holds 0.50" in bad.problems[0]


def test_activations(tmp_path, out):
    folder = families.build("qwen2", tmp_path)

    # One large input ruins the 4-bit rounding of its whole group, and the weights ignore it.
    def add_outliers(tensors):
        tensors["model.layers.1.post_attention_layernorm.weight"][::16] *= 60
        for name in ("gate", "up"):
            tensors[f"model.layers.1.mlp.{name}_proj.weight"][:, ::16] = 0

    tiny.edit_tensors(folder, add_outliers)
    convert(folder, out, outtype="nvfp4")
    study = verify(folder, out, activations=True, **QUICK).files[0].activations
    assert {it.name for it in study.tensors[:2]} == {"blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"}
    assert study.w4a8_kld < study.suggested_kld < 0.7 * study.w4a4_kld
    assert 0.5 < sum(it.kld for it in study.tensors) / (study.w4a4_kld - study.w4a8_kld) < 2
    run("gguf-requant", out, tagged := tmp_path / "tagged.gguf", "--prec-a4", f"@{study.tags_file}")
    assert set(ggufs.barred(tagged)) == {it.name for it in study.tensors if not it.prec_a4} | {"token_embd.weight"}


@pytest.mark.parametrize(
    ("call", "timeout", "message"),
    [
        (partial(int, "x"), None, "it failed: ValueError: invalid literal"),
        (os.abort, None, "it crashed with signal 6"),
        (partial(time.sleep, 60), 0.5, "did not end within 0.5 s"),
    ],
)
def test_a_failure_in_the_child_process_is_explained(call, timeout, message):
    with pytest.raises(RuntimeFailure, match=message):
        in_child(call, timeout=timeout)


def test_only_the_child_process_loads_llama_cpp():
    code = "import sys, hf2gguf.verifying.verify; print('llama_cpp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_generation_tags_print_nothing():
    template = "<{%- generation %}{{ messages[0].content }}{% endgeneration %}>"
    assert templates.render(template, [[{"role": "user", "content": "Hi"}]]) == ["<Hi>"]
