"""`--transform hadamard`, against llama.cpp's output for the unrotated file."""

import subprocess

import numpy as np
import pytest

from gguf_tools import Error, check
from gguf_tools.tensors.input_transform import hadamard, hadamard_matrix
from hf2gguf import convert
from tests.support import drafting, families, ggufs, libllama, metrics, tiny
from tests.support.commands import TOOLS
from tests.support.hadamard import fold
from tests.support.transforms import record_of

TAKING = ("llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


def test_butterflies_multiply_by_the_matrix():
    rows = ggufs.random(300, 512)
    assert np.allclose(hadamard(rows, 256).reshape(-1, 256), rows.reshape(-1, 256) @ hadamard_matrix(256), atol=1e-5)


@pytest.mark.parametrize("name", families.sample("mistral", "qwen3_5_moe_text", among=TAKING))
def test_a_rotated_file_computes_what_the_plain_one_does(name, tmp_path, out):
    folder = families.build(name, tmp_path)
    convert(folder, plain := tmp_path / "plain.gguf", outtype="f32")
    convert(folder, out, outtype="f32", transform="hadamard")
    folding = record_of(out).folding
    assert folding.has_tied_head != ("output.weight" in folding.weights) and check(out).passed
    assert any("ffn_down" in it for it in folding.weights)
    found, expected = (libllama.logits(it, tiny.TOKENS) for it in (out, plain))
    assert metrics.typical_distance(found, expected) < metrics.FLOAT_LIMIT


@pytest.mark.parametrize("name", families.sample("qwen3_5_text", among=("qwen3_5_text", "qwen3_5_moe_text")))
def test_mtp_layers_draft_as_before_in_the_models_file_and_in_their_own(name, tmp_path, out):
    folder = families.build(name, tmp_path)
    families.add_mtp(name, folder)
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    tiny.edit_tensors(folder, lambda tensors: {key: it for key, it in tensors.items() if key != "lm_head.weight"})
    convert(folder, plain := tmp_path / "plain.gguf", outtype="f32")
    inputs = tiny.TOKENS, ggufs.random(len(tiny.TOKENS), tiny.SHAPE["hidden_size"])
    expected = drafting.mtp_logits(plain, *inputs)
    for alone in (False, True):
        convert(folder, out, outtype="f32", transform="hadamard", mtp=alone)
        assert ("blk.2.attn_q.weight" in record_of(out).folding.weights) == alone and check(out).passed
        assert metrics.typical_distance(drafting.mtp_logits(out, *inputs), expected) < metrics.FLOAT_LIMIT


def test_an_older_build_does_not_load_it(folder, out):
    convert(folder, out, outtype="q8_0", transform="hadamard")
    done = subprocess.run([TOOLS / "llama-simple", "-m", out, "-n", "1", "a"], capture_output=True)
    assert done.returncode != 0 and b"wrong number of tensors" in done.stderr


def test_a_head_that_a_draft_model_borrows_can_be_left_as_it_is(folder, out):
    for options in ({"leave_output_tensor": True}, {"output_tensor_type": "f16"}):
        convert(folder, out, outtype="q8_0", transform="hadamard", **options)
        assert not {"output.weight", "token_embd.weight"} & set(record_of(out).folding.tensors)


def test_other_architectures_and_folded_checkpoints_are_refused(tmp_path, out):
    with pytest.raises(Error, match=r"qwen2 architecture does not run rotated weights\. Try --transform scale"):
        convert(families.build("qwen2", tmp_path), out, transform="hadamard")
    fold(folder := tiny.build(tmp_path / "llama"))
    with pytest.raises(Error, match="transformed already"):
        convert(folder, out, transform="hadamard")
    report = convert(folder, out, outtype="q8_0", transform="auto")
    assert record_of(out) is None and "not-transformed" in [it.code for it in report.diagnostics]
