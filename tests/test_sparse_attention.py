"""What the rows of the families with an indexer cannot show."""

import pytest

from hf2gguf import Error, convert, verify
from support import families, judge, tiny

M3 = "minimax_m3_vl_text"


def test_gguf_verify_runs_minimax_m3_with_its_indexer(tmp_path, out):
    folder = families.build(M3, tmp_path)
    convert(folder, out, outtype="f32")
    assert judge.distance(judge.logits(out, tiny.TOKENS), families.expected(M3, folder)) > 0.05  # no flash attention
    assert verify(folder, out, context=64, chunks=1).passed


def test_qwen4_exp_needs_the_constants_of_its_hash(tmp_path, out):
    folder = families.build("qwen4_exp_text", tmp_path)
    tiny.edit_tensors(folder, lambda it: it | {name: it[name].float() for name in it if "layer_multipliers" in name})
    with pytest.raises(Error, match="layer_multipliers must hold 3 I64 values"):
        convert(folder, out)
