"""`--pooling`, against sentence-transformers' pooling of the same model."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from gguf_tools import Error, edit
from hf2gguf import convert, verify
from tests.support import families, ggufs, libllama, metrics, tiny, tokenizers

TEXT = tokenizers.AWKWARD[0]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A DistilBERT with no modules.json, and the report of its file."""
    folder = families.build("distilbert", tmp_path_factory.mktemp("encoder"))
    tiny.edit_json(folder / "tokenizer_config.json", pad_token="<|start|>")
    (folder / "chat_template.jinja").unlink()  # sentence-transformers would apply it
    return folder, convert(folder, folder.with_name("states.gguf"), outtype="f32")


def codes(report):
    return [each.code for each in report.diagnostics]


def test_with_no_choice_the_file_gives_each_state_and_a_warning_the_choice(encoder, out):
    folder, report = encoder
    assert codes(report) == ["no-pooling"] and "--pooling mean, cls or last" in report.warnings[0]
    assert convert(folder, out, outtype="f32", pooling="none").warnings == []
    (states,), (chosen,) = (libllama.embeddings(path, [TEXT]) for path in (report.output, out))
    assert np.ndim(states) == 2 and np.array_equal(states, chosen)


@pytest.mark.parametrize(("name", "mode"), [("mean", "mean"), ("cls", "cls"), ("last", "lasttoken")])
def test_a_chosen_pooling_is_sentence_transformers(name, mode, encoder, out):
    folder, report = encoder
    assert edit(report.output, out, pooling=name).warnings == []
    expected = SentenceTransformer(modules=[Transformer(str(folder)), Pooling(128, mode)], device="cpu").encode([TEXT])
    assert metrics.distance(libllama.pooled(out, [TEXT]), expected) < families.limit("distilbert")


def test_verify_takes_a_chosen_pooling_and_an_older_file_with_no_token_types(encoder, out):
    folder, _ = encoder
    assert convert(folder, out, outtype="f32", pooling="mean").warnings == []
    older = ggufs.without(folder.with_name("states.gguf"), out.with_name("older.gguf"), "token_types.weight")
    assert [it.problems for it in verify(folder, [out, older], chunks=1, context=32).files] == [[], []]


def test_verify_fails_a_chat_model_with_a_pooling(clean, clean_gguf, out):
    assert codes(edit(clean_gguf, out, pooling="last")) == ["pooled-decoder"]
    assert "llama.pooling_type" in str(verify(clean, out, exact_only=True).files[0].problems)


def test_a_models_own_pooling_is_changed_with_a_warning_and_a_rerankers_never(encoder, out):
    edit(encoder[1].output, out, pooling="mean")
    assert codes(edit(out, pooling="cls")) == ["pooling-changed"]
    edit(out, override_kv={"bert.pooling_type": 4})
    with pytest.raises(Error, match="would give no scores"):
        edit(out, pooling="mean")
