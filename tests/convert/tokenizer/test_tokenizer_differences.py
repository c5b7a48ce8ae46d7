"""Where llama.cpp would tokenize or stop otherwise than the source: the file is made right, or else refused."""

import json
from functools import partial

import pytest
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors

from gguf_tools import requantize
from gguf_tools.runtimes import known_tokens
from gguf_tools.runtimes.pre_tokenizers import pre_tokenizer_named
from hf2gguf import convert, verify
from hf2gguf.opening.acceptance import NotAccepted
from tests.support import ggufs, libllama, tiny, tokenizers
from tests.support.commands import LLAMA_CPP
from tests.support.tokenizers import AWKWARD, LLAMA, TEMPLATE, trained

CHAT = [{"role": role, "content": text} for role, text in (("user", "Hello"), ("assistant", "world"), ("user", "a"))]
MARKERS = ["<|start|>", "<|stop|>"]
SPACED = "{% for m in messages %}<|start|> {{ m.content }}<|stop|>{% endfor %}"
CASED = ["Café in Köln", "ǅ İstanbul Ａ ÅNGSTRÖM"]


def written(folder, rows=1000, config=None, **options):
    """The file of the folder's tokenizer, and the codes of its diagnostics."""
    settings = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": rows} | (config or {})
    (folder / "config.json").write_text(json.dumps(settings))
    report = convert(folder, folder / "vocab.gguf", vocab_only=True, **options)
    return folder / "vocab.gguf", [each.code for each in report.diagnostics]


def refusal(folder, **options):
    with pytest.raises(NotAccepted) as caught:
        written(folder, **options)
    return caught.value


def same_tokens(folder, path, texts=()):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [*texts, tokenizer.apply_chat_template(CHAT, tokenize=False)] if tokenizer.chat_template else texts
    return libllama.tokenize(path, texts) == tokenizer(texts).input_ids


def llama(folder, template=TEMPLATE, markers=MARKERS, **settings):
    trained(folder, **LLAMA)
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, chat_template=template, **settings)
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.save_pretrained(folder)


def edit_pipeline(folder, **parts):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(str(folder / "tokenizer.json"))


def with_ordinary_tokens(folder, *texts, merges=()):
    """Put them between the ordinary tokens and the added ones. Gives their ids."""
    content = json.loads((folder / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    new = {text: 384 + place for place, text in enumerate(texts)}
    ids |= {token["content"]: token["id"] for token in content["added_tokens"]} | new
    content["model"]["merges"] += merges
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return set(new.values())


def prepends(folder):
    """As transformers 4 saved Llama's tokenizer."""
    steps = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    edit_pipeline(folder, normalizer=steps, pre_tokenizer=None)


@pytest.mark.parametrize("files", ["as saved", "tokenizer.model", "an older tokenizer.json"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3"])
def test_no_space_follows_a_special_token_unless_the_source_adds_one(files, model_type, tmp_path):
    llama(tmp_path)
    listed = {600 + place: {"content": text, "special": True} for place, text in enumerate(MARKERS)}
    tiny.edit_json(tmp_path / "tokenizer_config.json", legacy=False, added_tokens_decoder=listed, add_bos_token=False)
    if files == "tokenizer.model":
        (tmp_path / "tokenizer.json").unlink()
    elif files == "an older tokenizer.json":
        prepends(tmp_path)
    path, codes = written(
        tmp_path, config={"model_type": model_type, "pad_token_id": None, "max_position_embeddings": 64}
    )
    assert codes == [] and same_tokens(tmp_path, path, [*AWKWARD, "<s>a</s>\n<s> a"])


def test_the_kind_that_older_builds_load_must_be_accepted(tmp_path):
    llama(tmp_path)
    assert refusal(tmp_path, pre_tokenizer="default").names == ["space-after-special-tokens"]
    path, _ = written(tmp_path, pre_tokenizer="default", accept=["space-after-special-tokens"])
    assert ggufs.keys(path)["tokenizer.ggml.model"] == "llama" and not same_tokens(tmp_path, path)


@pytest.mark.parametrize(
    ("template", "kind"),
    [(TEMPLATE, "llama"), (SPACED, "gpt2"), (TEMPLATE + SPACED, None)],
    ids=["no spaces", "spaces", "both"],
)
def test_a_legacy_tokenizer_adds_no_second_space(template, kind, tmp_path):
    llama(tmp_path, template, legacy=True)
    tiny.edit_json(tmp_path / "tokenizer_config.json", legacy=True)
    if kind is None:
        assert refusal(tmp_path).names == ["space-after-special-tokens"]
    path, _ = written(tmp_path, accept=["space-after-special-tokens"])
    assert ggufs.keys(path)["tokenizer.ggml.model"] == (kind or "llama")
    assert same_tokens(tmp_path, path, ["Hello world"]) == bool(kind)


def test_tokens_across_a_line_end_rule_out_the_newer_kind(tmp_path):
    trained(tmp_path, by_line=False, **LLAMA)
    tiny.edit_json(tmp_path / "tokenizer_config.json", legacy=False, chat_template="<s>{{ messages[-1].content }}")
    assert refusal(tmp_path).names == ["space-after-special-tokens"]


def test_a_metaspace_that_splits(tmp_path):
    llama(tmp_path)
    tiny.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    edit_pipeline(tmp_path, pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=True))
    assert same_tokens(tmp_path, written(tmp_path)[0], AWKWARD)
    edit_pipeline(tmp_path, pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="always", split=True))
    assert refusal(tmp_path).names == ["pre-tokenizer"]


@pytest.mark.parametrize(
    ("token", "shows"),
    [
        (AddedToken("<|stop|>", rstrip=True), True),
        (AddedToken("<|start|>", lstrip=True), True),
        (AddedToken("<|start|>", rstrip=True), False),
    ],
)
def test_tokens_that_strip_are_refused_if_a_chat_shows_it(token, shows, tmp_path):
    tokenizer = tokenizers.byte_level()
    tokenizer.add_tokens([token], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    if shows:
        assert refusal(tmp_path).names == ["tokens-that-strip"]
    path, codes = written(tmp_path, accept=["tokens-that-strip"] if shows else [])
    assert codes == ["tokens-that-strip"] and same_tokens(tmp_path, path) != shows


def test_a_chat_whose_tokens_all_strip_is_right(tmp_path):
    stripping = [AddedToken(text, rstrip=True) for text in MARKERS]
    llama(tmp_path, markers=["<|endoftext|>", *stripping])
    path, codes = written(tmp_path)
    assert "tokens-that-strip" not in codes and same_tokens(tmp_path, path)


def test_an_ordinary_token_that_llama_cpp_knows_by_its_text_stays_ordinary(tmp_path):
    tokenizers.byte_level().save_pretrained(tmp_path)
    texts = ["</s>", "<eos>", "[PAD]", "<PRE>", "<|message|>"]
    with_ordinary_tokens(tmp_path, *texts, "</", "</s", merges=[["<", "/"], ["</", "s"], ["</s", ">"]])
    path, codes = written(tmp_path)
    assert codes == [] and libllama.stop_tokens(path) == {383} and same_tokens(tmp_path, path, [" ".join(texts)])
    keys = ggufs.keys(path)
    assert {line.replace(" ", "") for line in keys["tokenizer.ggml.merges"]} <= set(keys["tokenizer.ggml.tokens"])


def test_each_listed_text_does_stop_llama_cpp():
    source = (LLAMA_CPP / "src/llama-vocab.cpp").read_text(encoding="utf-8")
    tests = source.partition("special_eog_ids.clear()")[2].partition("special_eog_ids.insert(t.second)")[0]
    texts = {line.split('"')[1] for line in tests.splitlines() if line.strip().startswith("|| t.first ==")}
    assert texts == known_tokens.STOPS


def test_six_stop_tokens_have_keys(tmp_path):
    tokenizers.byte_level().save_pretrained(tmp_path)
    stops = [383, *range(300, 305)]
    assert libllama.stop_tokens(written(tmp_path, config={"eos_token_id": stops})[0]) == set(stops)
    assert "1 of the model's 7 stop tokens" in str(refusal(tmp_path, config={"eos_token_id": [*stops, 305]}))


def test_a_model_with_no_eos_does_not_stop_at_text(tmp_path):
    tokenizers.byte_level().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert libllama.stop_tokens(written(tmp_path)[0]) == {384}


def test_suppressed_tokens(tmp_path):
    tokenizers.byte_level().save_pretrained(tmp_path)
    bans = {"suppress_tokens": [5, 6, 1000], "bad_words_ids": [[7], [383], [8, 9]]}
    tiny.edit_json(tmp_path / "generation_config.json", **bans)
    path, _ = written(tmp_path)
    assert ggufs.keys(path)["tokenizer.ggml.suppress_tokens"] == [5, 6, 7] and libllama.tokenize(path, ["a"])


def test_a_template_gets_no_bos_that_the_source_lacks(tmp_path):
    tokenizer = tokenizers.byte_level()
    tokenizer.chat_template = "{{ bos_token }}" + TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "tokenizer_config.json", bos_token=None)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT, tokenize=False)
    template = ggufs.keys(written(tmp_path)[0])["tokenizer.chat_template"]
    assert tokenizer.apply_chat_template(CHAT, chat_template=template, tokenize=False) == expected


def test_chatglm3s_own_tokens(tmp_path):
    processor = trained(tmp_path, **LLAMA)
    tiny.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="ChatGLMTokenizer")
    assert refusal(tmp_path).names == ["opening-tokens"]
    path, _ = written(tmp_path, accept=["opening-tokens"])
    text = "philosophy for people"
    assert libllama.tokenize(path, [f"[gMASK]sop<|user|>{text}<|assistant|>"]) == [
        [601, 603, 606, *processor.encode(text), 607]
    ]
    assert libllama.stop_tokens(path) == {2, 606, 608}


@pytest.mark.parametrize("pattern", ["gpt-4o", "qwen2"])
def test_a_word_that_only_ignore_merges_gives(pattern, tmp_path):
    tokenizers.byte_level(tokenizers.split(*pre_tokenizer_named(pattern).patterns)).save_pretrained(tmp_path)
    assert ggufs.keys(written(tmp_path)[0])["tokenizer.ggml.pre"] == pattern
    with_ordinary_tokens(tmp_path, "Ġzebra")
    if pattern == "qwen2":
        assert refusal(tmp_path).names == ["ignore-merges"]
    else:
        assert same_tokens(tmp_path, written(tmp_path)[0], ["a zebra"])


def wordpiece(*more, **settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Café", "café", "cafe", "in", "Köln", "köln", "koln"]
    return transformers.BertTokenizer(vocab={word: at for at, word in enumerate([*words, *more])}, **settings)


@pytest.mark.parametrize("lowers", [True, False])
def test_the_settings_do_lower_case_wins(lowers, tmp_path):
    wordpiece(do_lower_case=not lowers).save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "tokenizer_config.json", do_lower_case=lowers)
    assert same_tokens(tmp_path, written(tmp_path)[0], CASED)


def test_wordpiece_for_a_script_that_llama_cpp_damages(tmp_path):
    tokenizer = wordpiece("\u110b\u1161\u11ab")
    tokenizer.save_pretrained(tmp_path)
    assert refusal(tmp_path).names == ["wordpiece-scripts"]
    assert not same_tokens(tmp_path, written(tmp_path, accept=["wordpiece-scripts"])[0], ["안"])


@pytest.mark.parametrize("kind", ["WordPiece", "Unigram", "BPE"])
def test_an_embedder_that_lowers_its_input(kind, tmp_path):
    plain, folder = tmp_path / "plain", tmp_path / "embedder"
    tiny.build(plain, "bert", auto=transformers.AutoModel, vocab_size=1000, pad_token_id=0)
    (plain / "chat_template.jinja").unlink()
    if kind == "WordPiece":
        wordpiece(do_lower_case=False).save_pretrained(plain)
    elif kind == "Unigram":
        trained(tmp_path, "spiece.model", model_type="unigram", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        transformers.T5Tokenizer.from_pretrained(tmp_path, extra_ids=0).save_pretrained(plain)
    SentenceTransformer(modules=[modules.Transformer(str(plain)), modules.Pooling(128)], device="cpu").save(str(folder))
    tiny.edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    out = tmp_path / "vocab.gguf"
    if kind == "BPE":
        with pytest.raises(NotAccepted, match="--accept lower-case"):
            convert(folder, out, vocab_only=True)
    else:
        convert(folder, out, vocab_only=True)
        source = SentenceTransformer(str(folder), device="cpu")
        assert libllama.tokenize(out, CASED) == [source.preprocess([text])["input_ids"][0].tolist() for text in CASED]


def verdict(folder, path):
    (found,) = verify(folder, path, exact_only=True).files
    return found


def strips_after_a_turn(folder):
    tokenizer = tokenizers.byte_level()
    tokenizer.add_tokens([AddedToken("<|stop|>", rstrip=True)], special_tokens=True)
    tokenizer.save_pretrained(folder)


def opens_with_two_tokens(folder):
    opening = [("<|begin|>", 381), ("<|start|>", 382)]
    edit_pipeline(folder, post_processor=processors.TemplateProcessing("<|begin|> <|start|> $A", None, opening))


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (strips_after_a_turn, "tokens-that-strip"),
        (opens_with_two_tokens, "opening-tokens"),
        (partial(edit_pipeline, normalizer=normalizers.Lowercase()), "normalizer"),
    ],
)
def test_verify_passes_an_accepted_difference_and_no_other(change, code, tmp_path):
    folder = tiny.build(tmp_path / "model")
    change(folder)
    path = convert(folder, tmp_path / "out.gguf", accept=[code]).output
    other = requantize(path, tmp_path / "other.gguf", override_kv={"tokenizer.ggml.pre": "gpt-2"}).output
    right, wrong = verify(folder, [path, other], exact_only=True).files
    assert right.problems == [] and all(text.startswith(code) for text in right.accepted)
    assert wrong.suspects == ["tokenizer.ggml.pre"]


def test_verify_takes_an_accepted_pre_tokenizer(tmp_path):
    folder = tiny.build(tmp_path / "model")
    edit_pipeline(folder, pre_tokenizer=tokenizers.split(r"\p{N}{1,4}"))
    path = convert(folder, tmp_path / "out.gguf", pre_tokenizer="llama3", accept=["pre-tokenizer"]).output
    found = verdict(folder, path)
    assert found.problems == [] and "texts get other tokens" in str(found.accepted)


@pytest.mark.parametrize(
    ("step", "suspect"),
    [("fit_stripping", "tokenization"), ("keep_ordinary", "tokenizer.ggml.eos_token_id")],
)
def test_verify_sees_a_fault_of_our_own_conversion(step, suspect, tmp_path, monkeypatch):
    folder = tiny.build(tmp_path / "model", vocab_size=400)
    strips_after_a_turn(folder) if step == "fit_stripping" else with_ordinary_tokens(folder, "</s>")
    monkeypatch.setattr(f"hf2gguf.tokenizer.{step}", lambda *_: False)
    assert verdict(folder, convert(folder, tmp_path / "out.gguf").output).suspects == [suspect]


def test_verify_lists_unusual_text_and_misses_no_suppressed_token(tmp_path):
    folder = tiny.build(tmp_path / "model")
    edit_pipeline(folder, normalizer=normalizers.NFC())
    path = convert(folder, tmp_path / "out.gguf").output
    tiny.edit_json(folder / "generation_config.json", suppress_tokens=[5])
    found = verdict(folder, path)
    assert found.suspects == ["tokenizer.ggml.suppress_tokens"]
    assert [each.subject for each in found.diagnostics if each.code == "unusual-text"] == [
        "cafe\u0301 with a decomposed accent"
    ]
