"""Published encoders, cross-encoders and T5s in llama.cpp, against transformers and sentence-transformers."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from hf2gguf import convert, verify
from tests.support import libllama, metrics
from tests.support.commands import downloaded
from tests.support.tokenizers import AWKWARD, WITHOUT_HANGUL

LIMIT = 1e-2  # these have GELU's erf form, and llama.cpp the tanh form
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "Bake the bread for forty minutes, and let it cool.",
]


@pytest.fixture(autouse=True)
def _without_gradients_or_leftovers(out):
    with torch.no_grad():
        yield
    out.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("repo", "texts"), [("FacebookAI/roberta-base", AWKWARD), ("distilbert/distilbert-base-uncased", WITHOUT_HANGUL)]
)
def test_an_encoders_tokens_and_states(repo, texts, out):
    assert [each.code for each in convert(repo, out, outtype="f32").diagnostics] == ["no-pooling"]
    tokenizer, model = (auto.from_pretrained(downloaded(repo)) for auto in (AutoTokenizer, AutoModel))
    expected = tokenizer(texts).input_ids
    assert libllama.tokenize(out, texts) == expected
    states = [model(torch.tensor([tokens])).last_hidden_state[0].numpy() for tokens in expected]
    error = metrics.distance(np.concatenate(libllama.embeddings(out, texts)), np.concatenate(states))
    assert error < LIMIT


@pytest.mark.parametrize("repo", ["google/flan-t5-small", "google-t5/t5-small"])
def test_t5s_tokens_and_logits(repo, out):
    assert convert(repo, out, outtype="f32").warnings == []
    tokenizer, model = (auto.from_pretrained(downloaded(repo)) for auto in (AutoTokenizer, AutoModelForSeq2SeqLM))
    assert libllama.tokenize(out, AWKWARD) == tokenizer(AWKWARD).input_ids
    source = tokenizer("translate English to German: " + " ".join(DOCUMENTS * 4)).input_ids
    assert len(source) > model.config.relative_attention_max_distance
    target = tokenizer("Berlin ist bekannt für seine Museen. " * 18).input_ids
    forced = torch.tensor([[model.config.decoder_start_token_id, *target]])
    expected = model(torch.tensor([source]), decoder_input_ids=forced).logits[0].numpy()
    error = metrics.distance(libllama.forced_logits(out, source, target), expected)
    assert error < LIMIT
    assert verify(repo, out, chunks=1, context=64).files[0].problems == []


def test_a_cross_encoders_scores(out):
    repo, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [(QUERY, document) for document in DOCUMENTS]
    (warning,) = convert(repo, out, outtype="f32", accept="token-types").warnings
    model = CrossEncoder(str(downloaded(repo)), device="cpu")
    tokens, found = libllama.reranked(out, pairs)
    assert tokens == [model.tokenizer(*pair).input_ids for pair in pairs]
    with_one_type = np.array([model.model(torch.tensor([each])).logits[0].numpy() for each in tokens])
    assert metrics.distance(found, with_one_type) < LIMIT
    # llama.cpp has no way to mark the document with the second token type. So it must be accepted.
    expected = model.predict(pairs)
    assert f"up to {np.abs(found[:, 0] - expected).max():.0f} logits" in warning
    verdict = verify(repo, out, chunks=2, context=64).files[0]
    assert verdict.score_error < LIMIT and verdict.embedding_error < LIMIT


def test_a_distilbert_classifiers_scores(out):
    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    assert convert(repo, out, outtype="f32").warnings == []
    tokenizer = AutoTokenizer.from_pretrained(downloaded(repo))
    model = AutoModelForSequenceClassification.from_pretrained(downloaded(repo))
    expected = model(**tokenizer(DOCUMENTS, padding=True, return_tensors="pt")).logits.numpy()
    assert metrics.distance(libllama.pooled(out, DOCUMENTS), expected) < LIMIT


def test_an_embedders_embeddings(out):
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    convert(repo, out, outtype="f32")
    found = libllama.pooled(out, DOCUMENTS)
    expected = SentenceTransformer(str(downloaded(repo)), device="cpu").encode(DOCUMENTS)
    assert metrics.distance(found / np.linalg.norm(found, axis=1, keepdims=True), expected) < LIMIT
