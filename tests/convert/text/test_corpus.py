"""The built-in calibration corpus, with real tokenizers and real chat templates."""

import itertools
import json
import re
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import tokenizers

from gguf_tools import requantize
from gguf_tools.container.parts import read_model
from gguf_tools.container.values import natural
from hf2gguf import calibrate, convert
from hf2gguf.measuring import prepared
from hf2gguf.opening.mapped import open_model
from hf2gguf.templates.conversations import content_of
from hf2gguf.templates.fallbacks import ChatWriter
from hf2gguf.text import corpus
from hf2gguf.text.chunks import BUILT_IN_TEXT, read_chunks
from tests.support import families, ggufs, libllama, tiny
from tests.support.commands import LLAMA_CPP, ROOT, SMOL, downloaded, invoke
from tests.support.matrices import largest_error, llama_imatrix

SHARES = {"prose": 0.27, "chats": 0.25, "languages": 0.23, "code": 0.18, "mathematics": 0.07}
TEMPLATES = LLAMA_CPP / "models/templates"
CHATS = [content_of(piece, "") for piece in corpus.pieces("chats")]
WITH_TOOLS = next(chat for chat in CHATS if chat.tools and chat.messages[0]["role"] == "system")
WITH_REASONING = next(chat for chat in CHATS if "reasoning_content" in chat.messages[-1])


def with_template(metadata, template):
    return metadata | {"tokenizer.chat_template": natural(template)}


@pytest.fixture(scope="module")
def metadata(clean):
    return open_model(clean).metadata


def test_the_pieces_are_varied_labelled_and_shipped():
    texts = [it.get("text") or json.dumps(it["messages"]) for kind in SHARES for it in corpus.pieces(kind)]
    assert len({text[:120] for text in texts}) == len(texts)
    assert len({it["language"] for it in corpus.pieces("languages")}) >= 15
    assert len({it["language"] for it in corpus.pieces("code")}) >= 10
    shipped = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["hf2gguf"]
    files = {path.stem: path for glob in shipped for path in (ROOT / "convert").glob(glob) if "corpus" in path.parts}
    assert files.keys() == SHARES.keys()
    assert all(re.match("# .*model-written", path.read_text("utf-8")) for path in files.values())


def test_it_has_nothing_of_the_text_that_verifies():
    def phrases(text):
        words = text.split()
        return {tuple(words[start : start + 8]) for start in range(len(words) - 7)}

    whole = "".join(path.read_text("utf-8") for path in (ROOT / "convert/text/corpus").iterdir())
    assert not phrases(BUILT_IN_TEXT.read_text("utf-8")) & phrases(whole)


@pytest.mark.parametrize("name", ["SmolLM2", "qwen35", pytest.param("llama-spm", marks=pytest.mark.sweep)])
def test_any_first_part_has_each_kinds_share_of_a_real_tokenizers_tokens(name):
    if name == "SmolLM2":  # it spells most scripts in bytes
        turns = list(corpus.turns(open_model(downloaded(SMOL)).metadata, 512))
        tokenizer = tokenizers.Tokenizer.from_file(str(Path(downloaded(SMOL), "tokenizer.json")))
        encoded = [tokenizer.encode(text) for _, text, _ in turns]
    else:
        path = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
        turns = list(corpus.turns(read_model(path).metadata, 512))
        encoded = libllama.tokenize(path, [text for _, text, _ in turns])
    kinds = [kind for (kind, _, _), tokens in zip(turns, encoded, strict=True) for _ in range(len(tokens))]
    assert len(kinds) >= 100_000
    for chunks in range(1, 129):
        counts, slack = Counter(kinds[: 512 * chunks]), 0.1 if chunks < 8 else 0.05 if chunks < 32 else 0.03
        assert {kind: counts[kind] / counts.total() for kind in SHARES} == pytest.approx(SHARES, abs=slack), chunks
    starts = {it["text"].strip()[:12]: it["language"] for it in corpus.pieces("languages")}
    early = itertools.compress(turns, (total < 64 * 512 for total in itertools.accumulate(map(len, encoded))))
    assert len({starts.get(text.strip()[:12]) for _, text, _ in early} - {None}) >= 15


def test_short_chunks_are_fair_too(metadata):
    kinds = [kind for kind, _, size in itertools.islice(corpus.turns(metadata, 64), 99) for _ in range(size)]
    counts = Counter(kinds[: 4 * 64])
    assert {kind: counts[kind] / counts.total() for kind in SHARES} == pytest.approx(SHARES, abs=0.1)


def test_more_chunks_than_there_are_give_all_of_the_text():
    metadata, calls = open_model(downloaded(SMOL)).metadata, []
    tokenizer = tokenizers.Tokenizer.from_file(str(Path(downloaded(SMOL), "tokenizer.json")))

    def encode(text):
        calls.append(len(text))
        return tokenizer.encode(text).ids

    few = corpus.corpus_chunks(encode, metadata, None, 3)
    assert len(calls) <= 4 and sum(calls) < 20_000
    chunks, text = corpus.corpus_chunks(encode, metadata, None, 10**6), corpus.corpus_text(metadata)
    tokens = encode(text)
    assert few == chunks[:3] and chunks == [tokens[at : at + 512] for at in range(0, len(tokens) - 511, 512)]
    stored = [it["text"] for kind in SHARES.keys() - {"chats"} for it in corpus.pieces(kind)]
    stored += [message["content"] for chat in CHATS for message in chat.messages]
    assert not Counter("".join("".join(stored).split())) - Counter(text)


def test_the_matrix_is_that_of_llama_imatrix_on_the_same_text(clean_gguf, metadata, tmp_path):
    (text := tmp_path / "corpus.txt").write_text(corpus.corpus_text(metadata)[:9000], "utf-8")
    llama_imatrix(clean_gguf, theirs := tmp_path / "theirs.gguf", "--parse-special", "-c", 256, "-b", 256, text=text)
    invoke("gguf-calibrate", clean_gguf, "--text", "builtin", "--chunks", 2, "-o", ours := tmp_path / "ours.gguf")
    assert largest_error(ours, theirs) < 0.01


def said_in(chat):
    words = [it.get("reasoning_content") or it["content"] for it in chat.messages if "tool_calls" not in it]
    words += [tool["function"]["description"] for tool in chat.tools or ()]
    words += [call["function"]["name"] for it in chat.messages for call in it.get("tool_calls", ())]
    return [max(re.findall(r"[\w ]+", each), key=len).strip() for each in words]


@pytest.mark.parametrize(
    ("name", "of_tools", "of_reasoning"),
    [
        ("Qwen-Qwen3-0.6B", "<tool_response>", "<think>\n{}"),
        ("openai-gpt-oss-120b", "to=functions.", "analysis<|message|>{}"),
        ("meta-llama-Llama-3.1-8B-Instruct", "ipython<|end_header_id|>", "assistant<|end_header_id|>\n\n{}"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "[TOOL_RESULTS]", "[/INST]{}"),
        ("google-gemma-2-2b-it", "<start_of_turn>user", "<start_of_turn>model\n{}"),  # no system role, and no tools
    ],
)
def test_a_chat_takes_the_fullest_form_that_a_template_has(name, of_tools, of_reasoning, metadata):
    writer = ChatWriter(with_template(metadata, (TEMPLATES / f"{name}.jinja").read_text()))
    assert of_tools in writer.write(WITH_TOOLS)
    assert of_reasoning.format(WITH_REASONING.messages[-1]["reasoning_content"]) in writer.write(WITH_REASONING)
    for chat in (WITH_TOOLS, WITH_REASONING):
        assert all(words in writer.write(chat) for words in said_in(chat))
    assert not [text for text in map(writer.write, CHATS) if text.startswith(("User:", "System:"))]


@pytest.mark.sweep
@pytest.mark.parametrize("path", sorted(TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_no_template_loses_a_part_of_a_chat(path, metadata):
    writer = ChatWriter(with_template(metadata, path.read_text()))
    for chat in (WITH_TOOLS, WITH_REASONING):
        assert all(words in writer.write(chat) for words in said_in(chat))


@pytest.mark.parametrize("template", [None, "{{ raise_exception('No.') }}", "{% if %}", "Hello", "{{ 'a' * 10**10 }}"])
def test_with_no_template_that_works_a_chat_is_a_transcript(template, metadata):
    others = {key: value for key, value in metadata.items() if key != "tokenizer.chat_template"}
    text = ChatWriter(with_template(others, template) if template else others).write(WITH_TOOLS)
    assert text.startswith("System: ") and all(words in text for words in said_in(WITH_TOOLS))


def test_a_long_default_system_prompt_does_not_fill_the_chats(metadata):
    template = (TEMPLATES / "unsloth-mistral-Devstral-Small-2507.jinja").read_text()
    assert "OpenHands" in template
    assert "OpenHands" not in ChatWriter(with_template(metadata, template)).write(WITH_REASONING)


def chunks_of(model, text, chunks, context=16, **options):
    return [batch[0].tolist() for batch in prepared.prepare(model, text, "cpu", context, chunks, 1, **options).batches]


def test_a_users_text_gives_at_most_half_and_the_fisher_sees_both(clean, tmp_path):
    model, encode = open_model(clean), tiny.tokenizer().encode
    own, broad = read_chunks(BUILT_IN_TEXT, encode, model.metadata, 16, 32), chunks_of(model, "builtin", 64)
    assert len(broad) == 64 and {chunk[0] for chunk in broad} == {tiny.tokenizer().bos_token_id}
    assert chunks_of(model, None, 5, broadened=True) == chunks_of(model, "builtin", 5, broadened=True) == broad[:5]
    assert chunks_of(model, BUILT_IN_TEXT, 5) == chunks_of(model, None, 5) == own[:5]
    assert chunks_of(model, BUILT_IN_TEXT, 1, broadened=True) == own[:1]
    assert sorted(chunks_of(model, BUILT_IN_TEXT, 7, broadened=True)) == sorted(own[:4] + broad[:3])
    (short := tmp_path / "short.txt").write_text("A few words only.")
    assert chunks_of(model, short, 64, 32, broadened=True)[0] == encode("A few words only.")

    for total in range(2, 130):
        for count in range(1, corpus.own_share(total) + 1):
            mixed = corpus.interleaved([[0]] * count, [[1]] * (total - count))
            seen = mixed[:: max(total // prepared._FEW_CHUNKS, 1)][: prepared._FEW_CHUNKS]
            assert len(mixed) == total and [0] in seen and [1] in seen


def test_generated_text_gives_half_too(clean, monkeypatch):
    monkeypatch.setattr(prepared, "generate_chunks", lambda *given: [tiny.TOKENS] * given[-1])
    chunks = chunks_of(open_model(clean), "self", 5, broadened=True)
    assert (len(chunks), chunks.count(tiny.TOKENS)) == (5, 3)


def test_a_file_of_that_name_is_read(clean, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("builtin").write_text("A few words only.")
    assert chunks_of(open_model(clean), "./builtin", 4, 32) == [tiny.tokenizer().encode("A few words only.")]


def test_gptq_takes_it_from_a_checkpoint_and_from_a_file(clean, clean_gguf, tmp_path):
    sample, name = {"calibrate": "builtin", "chunks": 2, "context": 32, "threads": 1}, "blk.1.ffn_down.weight"
    convert(clean, plain := tmp_path / "plain.gguf", outtype="q4_0")
    convert(clean, first := tmp_path / "first.gguf", outtype="q4_0", **sample)
    requantize(clean_gguf, second := tmp_path / "second.gguf", type="q4_0", **sample)
    assert (ggufs.blocks(first, name) == ggufs.blocks(second, name)).all()
    assert (ggufs.blocks(first, name) != ggufs.blocks(plain, name)).any()


@pytest.mark.parametrize("name", families.sample("bert", among=["bert", "t5"]))
def test_an_encoder_takes_it(name, tmp_path, out):
    assert calibrate(families.build(name, tmp_path), out, text="builtin", chunks=3, context=32).chunks == 3
