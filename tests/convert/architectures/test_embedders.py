"""Embedders and rerankers in llama.cpp, against sentence-transformers' own embeddings and scores."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import processors

from gguf_tools import check
from gguf_tools.runtimes.architectures import architecture_named
from hf2gguf import Error, calibrate, convert, verify
from hf2gguf.opening.mapped import open_model
from hf2gguf.running.devices import open_device
from hf2gguf.running.runner import LayerRunner
from hf2gguf.running.skeleton import stack_of
from hf2gguf.text.chunks import BUILT_IN_TEXT
from tests.support import families, ggufs, libllama, metrics, packers, tiny, tokenizers
from tests.support.families import ROWS

VERIFIED_LIMIT = 3e-3  # gguf-verify runs llama.cpp as it is, with GELU from a table of F16
TEXTS = [tokenizers.AWKWARD[0], tokenizers.AWKWARD[6], "a"]
PAIRS = [(TEXTS[0], TEXTS[1]), (TEXTS[2], TEXTS[0]), (TEXTS[1], TEXTS[2])]
SAMPLE = {"chunks": 2, "context": 48}
DECODERS = [name for name, row in ROWS.items() if not (row.is_encoder or row.build or row.expected or row.found)]
TANH_GELU = {"hidden_act": "gelu_pytorch_tanh"}  # llama.cpp's form, since a few small scores magnify the difference
CLASSIFIERS = {
    "bert": TANH_GELU | {"type_vocab_size": 1},
    "roberta": TANH_GELU,
    "xlm-roberta": TANH_GELU,
    "camembert": TANH_GELU,
    "distilbert": {"activation": "gelu_pytorch_tanh"},
    "modernbert": {"classifier_pooling": "cls"},
    "modernbert mean": {"classifier_pooling": "mean", "classifier_activation": "silu"},
}


def save_tokenizer(folder, *added, single=None, pair=None):
    tokenizer = tokenizers.byte_level(size=381 - len(added))
    tokenizer.add_tokens(list(added))
    tokenizer.pad_token = "<|start|>"
    tokenizer.chat_template = None  # sentence-transformers would apply it
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    special = [(text, tokenizer.convert_tokens_to_ids(text)) for text in ("<|begin|>", "<|stop|>")]
    template = processors.TemplateProcessing(single=single or "$A", pair=pair or "$A $B", special_tokens=special)
    tokenizer.backend_tokenizer.post_processor = template
    tokenizer.save_pretrained(folder)


def without_head(name, tmp_path):
    """The family's tiny model, saved by its class with no head."""
    stack_of(tiny.load(families.build(name, tmp_path))).save_pretrained(
        folder := tmp_path / "bare",
        save_original_format=name != "exaone",  # transformers restores only half of its names in a bare model
    )
    tiny.tokenizer().save_pretrained(folder)
    return folder


def embedder(stack, pooling, *dense):
    """Save a sentence-transformers model beside the folder `stack`, and give it and its embeddings."""
    save_tokenizer(stack, single="<|begin|> $A <|stop|>")
    modules = [Transformer(str(stack)), Pooling(128, pooling_mode=pooling), *dense, Normalize()]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.save(str(folder := stack.with_name("embedder")), create_model_card=False)
    return folder, model.encode(TEXTS, batch_size=1)


def linear(inputs, outputs, bias=False):
    torch.manual_seed(inputs)
    return Dense(inputs, outputs, bias=bias, activation_function=torch.nn.Identity())


def normalized(path):
    found = libllama.pooled(path, TEXTS)
    return found / np.linalg.norm(found, axis=1, keepdims=True)


def classifier(name, tmp_path, labels=1):
    model_type = name.split()[0]
    settings = ROWS[model_type].settings | CLASSIFIERS.get(name, {}) | {"num_labels": labels}
    settings |= {"head_dim": 32, "pad_token_id": 382} if model_type == "qwen3" else {"num_key_value_heads": None}
    auto = transformers.AutoModelForSequenceClassification
    folder = tiny.build(tmp_path / "model", model_type, auto=auto, **settings)
    if model_type == "qwen3":
        save_tokenizer(folder)
    else:
        between = "<|stop|> <|stop|>" if model_type.endswith(("roberta", "camembert")) else "<|stop|>"
        save_tokenizer(folder, single="<|begin|> $A <|stop|>", pair=f"<|begin|> $A {between} $B <|stop|>")
    return folder


def yes_no_reranker(tmp_path, **settings):
    folder = tiny.build(tmp_path / "model", "qwen3", head_dim=32, max_position_embeddings=512, **settings)
    save_tokenizer(folder, "yes", "no")
    (folder / "README.md").write_text("# Qwen3-Reranker-Tiny\n")
    return folder


def verdict_of(folder, path, **options):
    return verify(folder, path, **SAMPLE, **options).files[0]


@pytest.mark.parametrize("name", families.sample("llama", "olmo2", "qwen3_moe", "gemma3_text", among=DECODERS))
def test_any_decoder_converts_without_its_head(name, tmp_path, out):
    folder = without_head(name, tmp_path)
    architecture = convert(tmp_path / "model", out, vocab_only=True, dry_run=True).architecture
    if not architecture_named(architecture).gives_embeddings:
        with pytest.raises(Error, match="gives no embeddings"):
            convert(folder, out)
        return
    assert "--pooling" in str(convert(folder, out, outtype="f32").warnings)
    with torch.no_grad():
        expected = stack_of(tiny.load(tmp_path / "model"))(torch.tensor([tiny.TOKENS])).last_hidden_state[0].numpy()
    assert metrics.distance(libllama.unpooled(out, tiny.TOKENS), expected) < families.limit(name)
    assert check(out).problems == []
    runner = LayerRunner(open_model(folder).source, open_device("cpu"))
    (states,) = runner.outputs([torch.tensor([tiny.TOKENS])])
    assert metrics.distance(states[0].numpy(), expected) < 2e-5


def test_a_multimodal_model_converts_without_its_head(tmp_path, out):
    folder = families.build("qwen3_vl_text", tmp_path)
    stack = transformers.AutoModel.from_pretrained(folder)
    stack.save_pretrained(bare := tmp_path / "bare")
    tiny.tokenizer().save_pretrained(bare)
    convert(bare, out, outtype="f32")
    with torch.no_grad():
        expected = stack(input_ids=torch.tensor([tiny.TOKENS])).last_hidden_state[0].numpy()
    assert metrics.distance(libllama.unpooled(out, tiny.TOKENS), expected) < metrics.FLOAT_LIMIT
    assert verdict_of(bare, out).embedding_error < VERIFIED_LIMIT


def test_a_head_that_was_lost_is_still_missing(tmp_path, out):
    folder = families.build("llama", tmp_path)
    tiny.edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(Error, match=r"Missing tensors: lm_head\.weight"):
        convert(folder, out)


def test_bare_names_show_that_there_is_no_head(tmp_path, out):
    """Qwen3-Embedding-8B is saved so."""
    folder = without_head("llama", tmp_path)
    tiny.edit_json(folder / "config.json", architectures=["LlamaForCausalLM"])
    assert "--pooling" in str(convert(folder, out).warnings) and "output.weight" not in ggufs.types(out)


@pytest.mark.parametrize(
    ("name", "pooling"),
    [
        ("qwen3", "lasttoken"),
        ("mistral", "lasttoken"),
        ("distilbert", "mean"),
        ("roberta", "cls"),
        ("modernbert", "mean"),
        ("nomic_bert", "mean"),
        ("eurobert", "mean"),
        ("embedding_gemma2_text", "mean"),
        ("t5 encoder", "mean"),
    ],
)
def test_embeddings_are_sentence_transformers(name, pooling, tmp_path, out):
    stack = families.build(name, tmp_path) if families.is_encoder(name) else without_head(name, tmp_path)
    if name == "mistral":  # llama.cpp has no window for it
        tiny.edit_json(stack / "config.json", sliding_window=None)
    folder, expected = embedder(stack, pooling)
    assert convert(folder, out, outtype="f32").warnings == []
    assert metrics.distance(normalized(out), expected) < families.limit(name)


@pytest.mark.parametrize(
    ("name", "sizes"), [("gemma3_text encoder", [(128, 256), (256, 128)]), ("qwen3", [(128, 64, True)])]
)
def test_dense_modules(name, sizes, tmp_path, out):
    stack = families.build(name, tmp_path) if families.is_encoder(name) else without_head(name, tmp_path)
    folder, expected = embedder(stack, "mean", *(linear(*size) for size in sizes))
    assert convert(folder, out, outtype="f32").warnings == []
    assert metrics.distance(normalized(out), expected) < families.limit(name)
    verdict = verdict_of(folder, out)
    assert verdict.problems == [] and verdict.embedding_error < VERIFIED_LIMIT
    convert(embedder(stack, "mean")[0], out, outtype="f32")
    folder, _ = embedder(stack, "mean", *(linear(*size) for size in sizes))
    assert "dense_2.weight is missing." in verify(folder, out, exact_only=True).files[0].problems


@pytest.mark.parametrize(
    ("name", "dense", "message"),
    [
        ("gemma3_text encoder", Dense(128, 128, bias=False), "have an activation"),
        ("gemma3_text encoder", linear(128, 128, bias=True), "have a bias"),
        ("gemma3_text encoder", linear(128, 64), "end in another size"),
        ("bert", linear(128, 128), "runs no Dense modules at all"),
    ],
    ids=["activation", "bias", "size", "bert"],
)
def test_dense_modules_that_llama_cpp_lacks_are_refused(name, dense, message, tmp_path, out):
    stack = families.build(name, tmp_path)
    _, before_them = embedder(stack, "mean")
    folder, _ = embedder(stack, "mean", dense)
    with pytest.raises(Error, match=message):
        convert(folder, out)
    convert(folder, out, outtype="f32", accept="dense-modules")
    assert metrics.distance(normalized(out), before_them) < families.limit(name)


def saved_again(folder, template=None, include_prompt=True, **settings):
    """The embedder as sentence-transformers saves it with these settings."""
    if template:
        (folder / "chat_template.jinja").write_text(template)
    modules = [Transformer(str(folder)), Pooling(128, "mean", include_prompt=include_prompt), Normalize()]
    SentenceTransformer(modules=modules, device="cpu", **settings).save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


PROMPTS = {"query": "Find the passage: "}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"prompts": PROMPTS, "default_prompt_name": "query"}, "default-prompt"),
        ({"template": tokenizers.TEMPLATE}, "input-template"),
        ({"truncate_dim": 32}, "truncate-dim"),
    ],
)
def test_what_sentence_transformers_does_around_the_model_must_be_accepted(settings, name, tmp_path, out):
    folder, plain = embedder(without_head("qwen3", tmp_path), "mean")
    expected = saved_again(folder, **settings).encode(TEXTS, batch_size=1)
    assert expected.shape != plain.shape or metrics.distance(plain, expected) > 0.03
    with pytest.raises(Error, match=f"add --accept {name} \\("):
        convert(folder, out)
    convert(folder, out, outtype="f32", accept=name)
    assert metrics.distance(normalized(out), plain) < metrics.FLOAT_LIMIT


def test_a_named_prompt_can_be_sent_unless_the_pooling_leaves_it_out(tmp_path, out):
    folder, _ = embedder(without_head("qwen3", tmp_path), "mean")
    expected = saved_again(folder, prompts=PROMPTS).encode_query(TEXTS, batch_size=1)
    assert [each.code for each in convert(folder, out, outtype="f32").diagnostics] == ["named-prompts"]
    found = libllama.pooled(out, [PROMPTS["query"] + text for text in TEXTS])
    assert metrics.distance(found / np.linalg.norm(found, axis=1, keepdims=True), expected) < metrics.FLOAT_LIMIT
    without = saved_again(folder, prompts=PROMPTS, include_prompt=False).encode_query(TEXTS, batch_size=1)
    assert metrics.distance(without, expected) > 0.03
    with pytest.raises(Error, match="--accept prompt-pooling"):
        convert(folder, out)


@pytest.mark.parametrize("name", ["modernbert", "gemma3_text encoder"])
@pytest.mark.parametrize("kind", ["sliding_attention", "full_attention"])
def test_an_encoder_with_one_kind_of_layer_runs_or_is_refused(name, kind, tmp_path, out):
    stack = families.build(name, tmp_path)
    layers = json.loads((stack / "config.json").read_text())["num_hidden_layers"]
    tiny.edit_json(stack / "config.json", layer_types=[kind] * layers)
    if (name, kind) != ("modernbert", "full_attention"):
        with pytest.raises(Error, match="no layer with"):
            convert(stack, out)
        return
    folder, expected = embedder(stack, "mean")
    convert(folder, out, outtype="f32")
    assert metrics.distance(normalized(out), expected) < metrics.FLOAT_LIMIT


@pytest.mark.parametrize(
    ("name", "labels"), [*((name, 3) for name in CLASSIFIERS), ("bert", 1), ("qwen3", 1), ("qwen3", 3)]
)
def test_scores_are_the_cross_encoders(name, labels, tmp_path, out):
    folder = classifier(name, tmp_path, labels)
    assert convert(folder, out, outtype="f32").warnings == []
    assert check(out).problems == []
    model, (_, found) = CrossEncoder(str(folder), device="cpu"), libllama.reranked(out, PAIRS)
    if name == "qwen3":  # llama.cpp gives probabilities
        expected = model.predict(PAIRS, batch_size=1, apply_softmax=labels > 1)
    else:
        expected = model.predict(PAIRS, batch_size=1, activation_fn=torch.nn.Identity())
    limit = 2e-4 if name == "distilbert" else metrics.FLOAT_LIMIT  # a steep GELU stands in for its head's ReLU
    assert metrics.distance(found[:, :labels], expected.reshape(len(PAIRS), labels)) < limit


@pytest.mark.parametrize("name", ["bert", "distilbert", "modernbert", "qwen3"])
def test_a_packed_cross_encoder_gives_what_its_floats_give(name, tmp_path, out):
    folder = classifier(name, tmp_path, labels=8)
    convert(packers.quantize(folder, packers.PACKERS["nvfp4"]), out, outtype="f32")
    _, expected = libllama.reranked(out, PAIRS)
    convert(folder, out)
    assert metrics.distance(libllama.reranked(out, PAIRS)[1], expected) < 0.05


@pytest.mark.parametrize("tied", [False, True])
def test_the_yes_no_reranker(tied, tmp_path, out):
    folder = yes_no_reranker(tmp_path, tie_word_embeddings=tied)
    convert(folder, out, outtype="f32")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    prompts, found = libllama.reranked(out, PAIRS)
    assert f"<Query>: {PAIRS[1][0]}\n<Document>: {PAIRS[1][1]}<|im_end|>" in tokenizer.decode(prompts[1])
    answers = tokenizer.convert_tokens_to_ids(["yes", "no"])
    expected = [torch.tensor(tiny.logits(folder, prompt)[-1, answers]).softmax(0).numpy() for prompt in prompts]
    assert metrics.distance(found, np.array(expected)) < metrics.FLOAT_LIMIT
    assert (
        metrics.distance(libllama.logits(out, tiny.TOKENS), tiny.logits(folder)) < metrics.FLOAT_LIMIT
    )  # it still generates


def test_a_reranker_that_sentence_transformers_saved(tmp_path, out):
    folder = yes_no_reranker(tmp_path)
    (folder / "README.md").unlink()
    assert "cls.output.weight" not in str(convert(folder, out, dry_run=True).tensors)
    model = CrossEncoder(str(folder), device="cpu")
    model.save(str(saved := tmp_path / "saved"), create_model_card=False)
    assert "LogitScore" in json.loads((saved / "modules.json").read_text())[-1]["type"]
    convert(saved, out, outtype="f32")
    assert (
        metrics.distance(libllama.reranked(out, PAIRS)[1][:, 0], model.predict(PAIRS, batch_size=1))
        < metrics.FLOAT_LIMIT
    )


def test_a_reranker_with_a_prompt_of_its_own_is_refused(tmp_path, out):
    folder = classifier("qwen3", tmp_path)
    (folder / "chat_template.jinja").write_text(tokenizers.TEMPLATE)
    with pytest.raises(Error, match="--accept input-template"):
        convert(folder, out)


def test_a_fine_tune_of_the_yes_no_reranker_may_have_another_prompt(tmp_path, out):
    folder = yes_no_reranker(tmp_path)
    (folder / "chat_template.jinja").write_text(tokenizers.TEMPLATE)
    assert convert(folder, out).warnings == []
    roles = "{{ messages[0].content }} or {{ (messages | selectattr('role', 'eq', 'document') | first).content }}?"
    (folder / "chat_template.jinja").write_text(roles)
    with pytest.raises(Error, match="--accept input-template"):
        convert(folder, out)


def test_nomic_berts_older_keys(tmp_path, out):
    folder = families.build("nomic_bert", tmp_path)
    expected = families.expected("nomic_bert", folder)
    current = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "rope_parameters")
    tiny.edit_json(folder / "config.json", *current, n_embd=128, n_inner=192, n_layer=2, n_head=4, rotary_emb_base=300)
    assert convert(folder, out, outtype="f32", pooling="none").warnings == []
    assert metrics.distance(libllama.states(out, tiny.TOKENS), expected) < metrics.FLOAT_LIMIT
    assert verdict_of(folder, out).embedding_error < VERIFIED_LIMIT


def test_a_reranker_needs_its_answers(tmp_path, out):
    folder = yes_no_reranker(tmp_path)
    save_tokenizer(folder, "oui")
    with pytest.raises(Error, match="'yes' and 'no' are not both tokens"):
        convert(folder, out)


@pytest.mark.parametrize(
    ("build", "measures", "changed"),
    [
        (lambda root: without_head("llama", root), {"embedding_error"}, "layers.1.mlp.down_proj.weight"),
        (lambda root: families.build("t5 flan", root), {"divergence"}, "encoder.final_layer_norm.weight"),
        (lambda root: families.build("t5 encoder", root), {"embedding_error"}, "encoder.final_layer_norm.weight"),
        (lambda root: classifier("distilbert", root, 3), {"embedding_error", "score_error"}, "classifier.weight"),
        (lambda root: classifier("qwen3", root), {"embedding_error", "score_error"}, "score.weight"),
        (yes_no_reranker, {"divergence", "score_error"}, "lm_head.weight"),
    ],
    ids=["headless", "t5", "t5 encoder", "cross-encoder", "qwen3 classifier", "yes or no"],
)
def test_each_kind_is_verified_and_calibrated(build, measures, changed, tmp_path, out):
    folder = build(tmp_path)
    convert(folder, out, outtype="f32")
    verdict = verdict_of(folder, out)
    assert verdict.problems == []
    assert {
        key for key in ("divergence", "embedding_error", "score_error") if getattr(verdict, key) is not None
    } == measures
    assert max(verdict.embedding_error or 0, verdict.score_error or 0) < VERIFIED_LIMIT

    calibrate(folder, matrix := tmp_path / "imatrix.gguf", text=BUILT_IN_TEXT, **SAMPLE)
    weights = {name for name, shape in ggufs.shapes(out).items() if "blk." in name and len(shape) > 1}
    assert {f"{name}.in_sum2" for name in weights if "attn_rel_b" not in name} <= set(ggufs.types(matrix))

    # With every difference in the tensors accepted, only running the file can find this one.
    tiny.edit_tensors(folder, lambda tensors: tensors[changed].neg_())
    assert len(verdict_of(folder, out, accept="*").problems) == 1


def test_a_rerankers_file_can_be_the_source(tmp_path, out):
    folder = classifier("roberta", tmp_path, 3)
    convert(folder, source := tmp_path / "source.gguf", outtype="f32")
    convert(folder, out, outtype="q8_0")
    verdict = verdict_of(source, out)
    assert verdict.passed and 0 < verdict.score_error < 0.05
