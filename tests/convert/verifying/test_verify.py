import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import tokenizers
import torch

from gguf_tools import requantize
from gguf_tools.container.reader import read_gguf
from gguf_tools.container.values import Kind, array, natural
from gguf_tools.runtimes.jinja.renderer import prompts_of
from gguf_tools.tensors.from_gguf import sources_of
from hf2gguf import convert, verify
from hf2gguf.child_process import RuntimeFailure, in_child
from tests.support import families, ggufs, tiny
from tests.support.commands import SMOL, invoke, run, run_json
from tests.support.headers import with_keys
from tests.support.mutants import Mutant

QUICK = {"chunks": 1, "context": 128, "threads": 1}


@pytest.mark.parametrize("name", ["llama", "gemma4_text moe", "deepseek_v3", "qwen3_next", "phi3", "smollm3", "bert"])
def test_right_files_pass(name, tmp_path):
    folder = families.build(name, tmp_path)
    files = [it.output for it in convert(folder, tmp_path / "{ftype}.gguf", outtype=["bf16", "q8_0", "q4_0", "nvfp4"])]
    assert [it.problems for it in verify(folder, files, **QUICK).files] == [[]] * 4


def test_several_files_end_in_one_table_and_keep_their_names_apart(clean_gguf, tmp_path):
    files = [requantize(clean_gguf, tmp_path / kind / "model.gguf", type=kind).output for kind in ("q8_0", "q4_0")]
    shown = invoke("gguf-verify", clean_gguf, *files, "--chunks", 1, "--context", 32, "--plot", tmp_path / "p.svg")
    rows = [row.split() for row in shown.stdout.strip().splitlines()[-2:]]
    assert [(row[0], row[-1]) for row in rows] == [("q8_0/model.gguf", "passed"), ("q4_0/model.gguf", "passed")]
    assert all(f"{kind}/model" in (tmp_path / "p.svg").read_text() for kind in ("q8_0", "q4_0"))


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
    files = {key: with_keys(right, tmp_path / f"{key}.gguf", {key: it}) for key, it in keys.items()}
    files["rope_freqs.weight"] = ggufs.without(right, tmp_path / "rope.gguf", "rope_freqs.weight")
    with monkeypatch.context() as patch:
        patch.setattr("hf2gguf.mapping.blocks.attention.rope_permutation", lambda heads, size: np.arange(heads * size))
        files["attn_q.weight"] = convert(folder, tmp_path / "unpermuted.gguf", outtype="q4_0").output
    good, *bad = verify(folder, [right, *files.values()], max_kld=0.1, **QUICK).files
    assert good.passed
    for culprit, verdict in zip(files, bad, strict=True):
        assert not verdict.passed and culprit in " ".join(verdict.problems + verdict.suspects)
    assert "SecurityError" in bad[2].problems[0] and "llama.cpp cannot run" in bad[3].problems[-1]
    assert bad[-1].divergence.mean_kld > 2 * good.divergence.mean_kld


def test_the_default_limit_does_not_stretch_to_a_wrong_key(clean, tmp_path):
    convert(
        clean,
        wrong := tmp_path / "wrong.gguf",
        outtype="q8_0",
        override_kv={"llama.attention.layer_norm_rms_epsilon": 1.0},
    )
    (verdict,) = verify(clean, wrong, **QUICK).files
    assert "over the limit" in verdict.problems[-1] and "epsilon" in verdict.suspects[0]


def test_dropped_yarn_and_a_gguf_source(tmp_path):
    convert(families.build("qwen3", tmp_path), right := tmp_path / "right.gguf")
    wrong = ggufs.without(right, tmp_path / "wrong.gguf", "qwen3.rope.scaling.type", "qwen3.rope.scaling.factor")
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
    assert good.passed and "blk.1.ffn_down.weight is not the source's: it holds 0.5 times" in bad.problems[0]


def test_a_deliberate_change_is_accepted_by_name(mixed, tmp_path):
    changes = {"override_kv": {"llama.context_length": 9999}, "prec_a4": {"output": True}}
    convert(mixed, changed := tmp_path / "changed.gguf", **changes)
    (verdict,) = verify(mixed, changed, **QUICK).files
    assert verdict.suspects == ["llama.context_length"] and "activations in output.weight" in verdict.accepted[0]

    flags = ["--accept", "*.context_length", "--accept", "output", "--accept", "typo", "--chunks", 1, "--context", 64]
    (verdict,) = run_json("gguf-verify", mixed, changed, *flags, schema="verify")["files"]
    assert verdict["passed"] and len(verdict["accepted"]) == 2 and "9999" in verdict["accepted"][0]
    assert "--accept 'typo' matches nothing" in verdict["warnings"][-1]


def test_a_file_may_lack_all_of_its_mtp_layers_or_cache_scales_but_not_some(tmp_path, out):
    folder = families.build("qwen3_5_text", tmp_path)
    convert(folder, trunk := tmp_path / "trunk.gguf")
    families.add_mtp("qwen3_5_text", folder)
    tiny.edit_tensors(folder, lambda it: it | {f"model.layers.1.self_attn.{x}_scale": torch.tensor(0.5) for x in "kv"})
    convert(folder, out)
    partial_files = [
        ggufs.without(out, tmp_path / f"{name}.gguf", name) for name in ("blk.2.attn_q.weight", "blk.1.attn_k.k_scale")
    ]
    whole, lacking, *bad = verify(folder, [out, trunk, *partial_files], **QUICK).files
    assert whole.passed and lacking.passed and len([it for it in lacking.warnings if "leaves out" in it]) == 2
    assert [verdict.suspects for verdict in bad] == [["blk.2.attn_q.weight"], ["blk.1.attn_k.k_scale"]]


def test_one_wrong_token_or_merge_is_caught(clean, clean_gguf, tmp_path):
    file, keys = read_gguf(clean_gguf), ggufs.keys(clean_gguf)
    tokens, merges = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.merges"]
    tokens[200], tokens[201] = tokens[201], tokens[200]  # two bytes that no test text holds
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": merges[:-1]}
    files = [
        Mutant(key, file.header.metadata | {key: array(Kind.STRING, items)}, sources_of(file)).write(tmp_path / key)
        for key, items in changes.items()
    ]
    assert [verdict.suspects for verdict in verify(clean, files, **QUICK).files] == [[key] for key in changes]


def test_the_same_model_in_other_keys_passes(tmp_path, out):
    """llama.cpp's converter gives Devstral's YaRN as keys where we write a table, and calls a Mistral `mistral3`."""
    ramp = {"beta_fast": 4.0, "beta_slow": 0.25}
    folder = tiny.build(tmp_path / "model", "mistral", rope_parameters=families.YARN | ramp, sliding_window=None)
    convert(folder, out)
    file = read_gguf(out)
    keys = {key.replace("llama.", "mistral3."): it for key, it in file.header.metadata.items() if "scaling" not in key}
    keys["general.architecture"] = natural("mistral3")
    tensors = {name: tensor for name, tensor in sources_of(file).items() if name != "rope_freqs.weight"}
    files = []
    for beta_fast in (4.0, 1.0):
        yarn = {"type": "yarn", "factor": 8.0, "original_context_length": 32, "yarn_beta_slow": 0.25}
        yarn = {
            f"mistral3.rope.scaling.{key}": natural(it) for key, it in (yarn | {"yarn_beta_fast": beta_fast}).items()
        }
        files.append(Mutant("", keys | yarn, tensors).write(tmp_path / f"{beta_fast}.gguf"))
    same, other = verify(folder, files, **QUICK).files
    assert same.passed and same.divergence.mean_kld < 1e-3 and other.suspects == ["rope_freqs.weight"]


def test_a_decoder_that_is_not_causal_and_a_tokenizer_that_opens_with_two_tokens(tmp_path, out):
    folder = tiny.build(tmp_path / "model", "qwen2", is_causal=False)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    opening = [(tokenizer.id_to_token(token), token) for token in (381, 382)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*(text for text, _ in opening), "$A"], special_tokens=opening
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    convert(folder, out, accept="opening-tokens")
    (verdict,) = verify(folder, out, **QUICK).files
    assert verdict.problems == [] and verdict.divergence.mean_kld < 1e-3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(int, "x"), "it failed: ValueError: invalid literal"),
        (os.abort, "it crashed with signal 6"),
    ],
)
def test_a_failure_in_the_child_process_is_explained(call, message):
    with pytest.raises(RuntimeFailure, match=message):
        in_child(call)


def test_only_the_child_process_loads_llama_cpp():
    code = "import sys, hf2gguf.verifying.verify; print('llama_cpp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_generation_tags_print_nothing():
    template = "<{%- generation %}{{ messages[0].content }}{% endgeneration %}>"
    assert prompts_of(template, [[{"role": "user", "content": "Hi"}]]) == ["<Hi>"]
