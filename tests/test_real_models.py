import pytest
from transformers import PreTrainedTokenizerFast

from hf2gguf import convert
from support import ggufs, judge, tiny
from support.commands import SMOL, downloaded
from support.tokenizers import AWKWARD


@pytest.mark.parametrize("repo", [SMOL])
def test_tokens_and_logits_are_transformers(repo, out):
    convert(repo, out, outtype="f32")
    # AutoTokenizer would rebuild the splitter from the class name, and lose SmolLM2's digit rule.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(downloaded(repo))
    expected = tokenizer(AWKWARD).input_ids
    assert judge.tokenize(out, AWKWARD) == expected
    assert judge.stop_tokens(out) >= {tokenizer.eos_token_id}
    assert ggufs.keys(out).get("tokenizer.chat_template") == tokenizer.chat_template
    tokens = expected[0] + expected[6]
    assert judge.distance(judge.logits(out, tokens), tiny.logits(downloaded(repo), tokens)) < 1e-3
    out.unlink()
