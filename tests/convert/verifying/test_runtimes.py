"""gguf-verify --runtime, in the real b9222 and Ollama: each fault is caught, beside the right file that passes."""

import json
import string

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from gguf_tools import Error
from gguf_tools.container.parts import read_model
from gguf_tools.runtimes.installed import runtimes_in
from hf2gguf import convert, convert_adapter, verify
from hf2gguf.verifying import samples
from hf2gguf.verifying.behaviour import inputs, llama_server
from hf2gguf.verifying.behaviour.image import ImageTrial
from hf2gguf.verifying.behaviour.pieces import Pieces
from hf2gguf.verifying.behaviour.probabilities import least_divergence
from hf2gguf.verifying.behaviour.session import Prediction, Setup
from hf2gguf.verifying.behaviour.trial import started
from hf2gguf.verifying.measures import log_softmax
from tests.support import adapters, chatting, families, ggufs, projectors, tiny
from tests.support.commands import OLLAMA, SMOL, TOOLS, conforming, downloaded, invoke

B9222, OLLAMA_24 = "llama.cpp b9222", "Ollama 0.24.0"
BOTH, BRIEFLY = [TOOLS, OLLAMA], {"chunks": 1, "context": 66, "threads": 1}
ALL = {"loading", "tokens", "probabilities", "chat", "tools", "thinking", "stop"}
TEMPLATE_KEY, EOS_KEY, GUARD = "tokenizer.chat_template", "tokenizer.ggml.eos_token_id", "blk.0.attn_k.k_scale"


def by_runtime(verdict):
    return {each.runtime: each for each in verdict.runtimes}


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return chatting.build(tmp_path_factory.mktemp("chatty") / "model")


@pytest.fixture(scope="module")
def verdicts(chatty, tmp_path_factory):
    """The changed keys are accepted, as a recipe accepts its own, so only a runtime can find the faults."""
    folder = tmp_path_factory.mktemp("Ève's files, new")
    changes = {
        "right": {},
        "endless": {"chat_template": chatting.ENDLESS},
        "wrong stop": {"special_tokens": {"eos": "<|begin|>"}},
    }
    files = [convert(chatty, folder / f"{name}.gguf", **options).output for name, options in changes.items()]
    report = verify(chatty, files, runtime=BOTH, accept=[TEMPLATE_KEY, EOS_KEY], **BRIEFLY)
    assert len(list(folder.iterdir())) == len(files)  # Ollama's copies are gone
    return dict(zip(changes, report.files, strict=True))


@pytest.mark.parametrize("runtime", [B9222, OLLAMA_24])
def test_the_right_file_behaves(runtime, verdicts):
    found = by_runtime(verdicts["right"])[runtime]
    assert verdicts["right"].passed and found.works
    assert (set(found.held), found.not_checked, found.accepted) == (ALL, {}, {})


@pytest.mark.parametrize("runtime", [B9222, OLLAMA_24])
def test_a_template_that_never_stops_is_caught(runtime, verdicts):
    found = by_runtime(verdicts["endless"])[runtime]
    assert list(found.failed) == ["stop"] and "3 of 3 turns that the source ends go on" in found.failed["stop"]
    assert not verdicts["endless"].passed and verdicts["endless"].suspects == ["runtime-stop"]


def test_a_wrong_stop_token_is_caught(verdicts):
    assert not verdicts["wrong stop"].passed
    for found in verdicts["wrong stop"].runtimes:
        assert list(found.failed) == ["stop"] and "ends its turn with <|stop|>, and generation" in found.failed["stop"]


def test_lost_tools_exit_with_3_unless_accepted(chatty, out):
    """Plain chats are as in the source, so the exact checks only warn."""
    convert(chatty, out, chat_template=chatting.TEMPLATE.replace("{{ tool | tojson }}", "{{ tool.function.name }}"))
    command = ["gguf-verify", chatty, out, "--runtime", TOOLS, "--chunks", 1, "--context", 16, "--threads", 1]
    said = invoke(*command, code=3).stdout
    assert "FAILED tools" in said and "--accept runtime-tools" in said and "where the source's has" in said
    (file,) = conforming(json.loads(invoke(*command, "--accept", "runtime-tools", "--json").stdout), "verify")["files"]
    assert list(file["runtimes"][0]["accepted"]) == ["tools"] and not any("--accept" in it for it in file["warnings"])


def test_a_model_that_never_stops_is_not_failed_for_that_and_a_coarse_file_passes(clean_gguf, clean, out):
    """The source is a GGUF file here. A stop token is still forced where that can be done."""
    convert(clean, out, outtype="q2_k")
    (verdict,) = verify(clean_gguf, out, runtime=BOTH, **BRIEFLY).files
    found = by_runtime(verdict)
    assert verdict.passed and verdict.divergence.mean_kld > 0.02, verdict.problems
    assert "stop" in found[B9222].held and "source itself does not end" in found[OLLAMA_24].not_checked["stop"]
    assert all("probabilities" in each.held for each in verdict.runtimes)


def test_a_runtime_that_computes_otherwise_and_a_stop_that_is_only_forced(clean, out, monkeypatch):
    convert(clean, out, special_tokens={"eos": "<|start|>"})
    flags = llama_server._flags
    monkeypatch.setattr(llama_server, "_flags", lambda setup: [*flags(setup), "--rope-freq-base", "500"])
    (found,) = verify(clean, out, runtime=TOOLS / "llama-server", **BRIEFLY).files[0].runtimes
    assert list(found.failed) == ["probabilities", "stop"] and "goes on after <|stop|>" in found.failed["stop"]


def bert(folder, *, is_cased, **settings):
    letters = string.ascii_letters + string.digits + string.punctuation
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    settings = {"auto": transformers.AutoModel, "vocab_size": len(words), "pad_token_id": 0} | settings
    tiny.build(folder, "bert", bos_token_id=None, eos_token_id=None, num_key_value_heads=None, **settings)
    for name in ("chat_template.jinja", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=not is_cased).save_pretrained(folder)
    return folder


def embedder(folder, *, is_cased):
    steps = [modules.Transformer(str(bert(folder / "plain", is_cased=is_cased))), modules.Pooling(128)]
    SentenceTransformer(modules=steps, device="cpu").save(str(folder / "embedder"), create_model_card=False)
    return folder / "embedder"


def test_cased_bert_is_caught_in_b9222_and_uncased_passes(tmp_path):
    """Without its guard, as other converters write it, b9222 loads the file and lowers every text."""
    cased, uncased = embedder(tmp_path / "cased", is_cased=True), embedder(tmp_path / "uncased", is_cased=False)
    guarded = convert(cased, tmp_path / "guarded.gguf").output
    ggufs.without(tmp_path / "guarded.gguf", tmp_path / "bare.gguf", GUARD)
    refused, misread = (
        it.runtimes[0] for it in verify(cased, [guarded, tmp_path / "bare.gguf"], runtime=TOOLS, **BRIEFLY).files
    )
    assert list(refused.failed) == ["loading"] and "WordPiece that keeps case" in refused.failed["loading"]
    assert list(misread.failed) == ["tokens", "embedding"] and misread.held == ["loading"]

    (verdict,) = verify(uncased, convert(uncased, tmp_path / "uncased.gguf").output, runtime=TOOLS, **BRIEFLY).files
    assert verdict.passed, verdict.problems
    assert all("decomposed accent" in text for text in verdict.runtimes[0].accepted.values())  # a fault of b9222's


def test_ollamas_own_wordpiece_is_caught_and_named(tmp_path, out):
    source = embedder(tmp_path, is_cased=False)
    (found,) = verify(source, convert(source, out).output, runtime=OLLAMA, **BRIEFLY).files[0].runtimes
    assert "for a text with accents" in found.failed["embedding"]


@pytest.mark.sweep
def test_the_real_cased_bert_is_caught_in_b9222(tmp_path):
    source = downloaded("google-bert/bert-base-cased")
    convert(source, tmp_path / "guarded.gguf", pooling="mean")
    ggufs.without(tmp_path / "guarded.gguf", tmp_path / "bare.gguf", GUARD)
    (verdict,) = verify(source, tmp_path / "bare.gguf", runtime=TOOLS, **BRIEFLY).files
    assert list(verdict.runtimes[0].failed) == ["tokens", "embedding"] and len(verdict.problems) == 2


@pytest.mark.sweep
def test_a_real_model_stops_but_not_with_a_template_that_sets_it_counting(tmp_path):
    source, counting = downloaded(SMOL), "{% for m in messages %}{{ m.content }}\n{% endfor %}1, 2, 3, 4,"
    files = [
        convert(source, tmp_path / "right.gguf"),
        convert(source, tmp_path / "counting.gguf", chat_template=counting),
    ]
    right, endless = verify(source, [it.output for it in files], runtime=BOTH, accept=TEMPLATE_KEY, **BRIEFLY).files
    assert right.passed and all("stop" in each.held for each in right.runtimes)
    assert all("stop" in each.failed for each in endless.runtimes)


def test_a_ranking_is_that_of_cross_encoder(tmp_path, out):
    settings = {"auto": transformers.AutoModelForSequenceClassification, "num_labels": 1, "type_vocab_size": 1}
    source = bert(tmp_path / "reranker", is_cased=False, **settings)
    tiny.edit_json(source / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    convert(source, out)
    found = by_runtime(verify(source, out, runtime=BOTH, **BRIEFLY).files[0])
    assert "ranking" in found[B9222].held and found[B9222].works
    assert "no way to give a reranker's" in found[OLLAMA_24].failed["loading"]

    pairs = [(inputs.QUERY, document) for document in inputs.DOCUMENTS]
    expected = CrossEncoder(str(source), device="cpu").predict(pairs, activation_fn=torch.nn.Identity())
    with started(runtimes_in([TOOLS])[0], Setup(read_model(out), 1, embeds=True, ranks=True)) as session:
        np.testing.assert_allclose(session.scores(inputs.QUERY, inputs.DOCUMENTS), expected, atol=0.01)


@pytest.mark.sweep
def test_an_adapter_is_applied_in_both(clean, clean_gguf, tmp_path):
    adapters.train(clean, tmp_path / "adapter")
    lora = convert_adapter(tmp_path / "adapter", tmp_path / "a, b.gguf", base=clean).output
    (verdict,) = verify(tmp_path / "adapter", clean_gguf, lora=lora, base=clean, runtime=BOTH, **BRIEFLY).files
    assert verdict.passed and all("probabilities" in each.held for each in verdict.runtimes), verdict.problems


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    source = projectors.build("llava", folder)
    projectors.convert_accepting(source, folder / "model.gguf")
    projectors.convert_accepting(source, folder / "mmproj.gguf", mmproj=True)
    return source, folder / "model.gguf", folder / "mmproj.gguf"


def test_an_image_of_the_towers_own_size_holds(seeing, unresized):
    source, *files = seeing
    _, projector = verify(source, files, runtime=TOOLS, **BRIEFLY).files
    assert projector.passed and projector.runtimes[0].held == ["loading", "image"], projector


def test_b9222s_other_resampling_is_caught(seeing):
    source, *files = seeing
    _, projector = verify(source, files, runtime=TOOLS, **BRIEFLY).files
    assert "KL divergence" in projector.runtimes[0].failed["image"]


@pytest.mark.sweep
def test_a_runtime_that_sees_another_image_is_caught(seeing, unresized, monkeypatch):
    source, *files = seeing
    check = ImageTrial.check

    def with_other_colours(trial, session):
        assert trial._reference
        vars(trial)["_pixels"] = samples.image(*trial._pixels.shape[1::-1])[..., ::-1].copy()
        check(trial, session)

    monkeypatch.setattr(ImageTrial, "check", with_other_colours)
    _, projector = verify(source, files, runtime=TOOLS, **BRIEFLY).files
    assert "KL divergence" in projector.runtimes[0].failed["image"]
    (alone,) = verify(source, files[1], runtime=TOOLS, **BRIEFLY).files
    assert alone.runtimes[0].works is None and "needs a text model" in alone.runtimes[0].not_checked["image"]


def test_an_mtp_head_is_run(tmp_path):
    source = families.build("qwen3_5_text", tmp_path)
    families.add_mtp("qwen3_5_text", source)
    tiny.edit_json(source / "config.json", full_attention_interval=2)  # or b9222 does not load it
    files = [convert(source, tmp_path / "whole.gguf").output, convert(source, tmp_path / "mtp.gguf", mtp=True).output]
    whole, head = verify(source, files, runtime=TOOLS, **BRIEFLY).files
    assert head.passed and head.runtimes[0].held == ["loading", "mtp"] and not head.warnings, head
    assert "mtp" in whole.runtimes[0].held and whole.runtimes[0].mtp_acceptance == head.runtimes[0].mtp_acceptance
    assert 0 <= head.runtimes[0].mtp_acceptance < 0.2  # it is random


def test_the_likeliest_tokens_never_prove_more_than_the_whole_divergence():
    generator, pieces = np.random.default_rng(0), Pieces([str(token).encode() for token in range(500)])

    def least_and_whole(source, other):
        expected, found = log_softmax(np.array([source, other], np.float32))
        top = Prediction([(int(token), float(found[token])) for token in np.argsort(-found)[:20]], 1)
        return least_divergence(expected, top, pieces), np.exp(expected) @ (expected - found)

    for noise in (0, 0.1, 1, 5):
        source = 3 * generator.standard_normal(500)
        least, whole = least_and_whole(source, source + noise * generator.standard_normal(500))
        assert least <= whole + 1e-5 and (least > 0.1) == (whole > 0.1)
    least, whole = least_and_whole(source, 0.01 * generator.standard_normal(500))  # it lists only unlikely tokens
    assert whole / 2 < least <= whole


def test_a_bad_request_is_refused_before_any_work(clean_gguf, tmp_path):
    with pytest.raises(Error, match="has neither llama-server nor ollama"):
        verify("no/such-model", clean_gguf, runtime=[TOOLS, tmp_path])
    with pytest.raises(Error, match=r"--exact-only runs no text.*--runtime"):
        verify("no/such-model", clean_gguf, runtime=TOOLS, exact_only=True)
