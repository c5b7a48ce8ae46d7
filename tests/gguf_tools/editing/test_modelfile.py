"""`--modelfile`: what it names, what it never replaces, what it refuses, and what Ollama makes of it."""

import base64
import io
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from gguf_tools import Error, edit, requantize
from gguf_tools.ollama import OllamaSettings
from hf2gguf import convert, convert_adapter
from tests.support import adapters, ggufs, metrics, ollama, projectors, tiny
from tests.support.commands import invoke

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def model(clean_gguf, tmp_path):
    return shutil.copy(clean_gguf, tmp_path / "m.gguf")


@pytest.fixture(scope="module")
def adapter(clean, tmp_path_factory):
    adapters.train(clean, folder := tmp_path_factory.mktemp("adapter"))
    convert_adapter(folder, folder / "lora.gguf")
    return folder / "lora.gguf"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """The reports of a text model in two types and of its projector."""
    folder = projectors.build("llava", tmp_path_factory.mktemp("seeing"))
    output = folder.with_name("v-{ftype}.gguf")
    return projectors.convert_accepting(folder, output, outtype=["f16", "q8_0"], with_mmproj=True, modelfile=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama.serving(tmp_path_factory.mktemp("ollama")) as running:
        yield running


def named(path):
    with open(path, encoding="utf-8") as file:  # noqa: PTH123 - a report gives it as text
        return [line.strip() for line in file if line.startswith(("FROM ", "ADAPTER "))]


def test_alone_it_leaves_even_a_read_only_model_as_it_is(model):
    with model.open("ab") as file:  # a copy would lose this
        file.write(bytes(64))
    model.chmod(0o444)
    before = model.stat()
    said = invoke("gguf-edit", model, "--modelfile").stdout
    assert (model.stat().st_ino, model.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert named(model.with_suffix(".Modelfile")) == ["FROM ./m.gguf"]
    assert "ollama create" in said and "m.gguf" not in said


def test_each_type_gets_one_that_names_the_projector(seeing):
    *models, projector = seeing
    assert projector.modelfile is None
    assert [named(report.modelfile) for report in models] == [
        [f"FROM ./v-{kind}.gguf", "FROM ./mmproj-v-f16.gguf"] for kind in ("f16", "q8_0")
    ]


@pytest.mark.parametrize("arguments", [("--type", "q8_0", "--resume"), ("Q8_0",)])
def test_requantizing_writes_it_beside_the_output(arguments, model, adapter, out):
    shutil.copy(adapter, model.parent)
    invoke("gguf-requant", model, out, *arguments, "--modelfile", "--modelfile-adapter", model.with_name("lora.gguf"))
    assert named(out.with_suffix(".Modelfile")) == ["FROM ./model.gguf", "ADAPTER ../lora.gguf"]


def test_a_dry_run_lists_it_and_writes_nothing(clean, model, out):
    assert convert(clean, out, modelfile=True, dry_run=True).modelfile == str(out.with_suffix(".Modelfile"))
    assert "Would write" in invoke("gguf-edit", model, "--modelfile", "--dry-run").stdout
    assert list(model.parent.iterdir()) == [model]


def test_only_an_unedited_one_is_replaced(model, adapter):
    path = model.with_suffix(".Modelfile")
    edit(model, modelfile=True, modelfile_adapter=adapter)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    edit(model, modelfile=True)
    assert named(path) == ["FROM ./m.gguf"]
    path.write_text(mine := path.read_text() + "SYSTEM Be brief.\n")
    with pytest.raises(Error, match=r"has been edited.*--overwrite"):
        edit(model, modelfile=True, general_name="New")
    assert path.read_text() == mine and ggufs.keys(model)["general.name"] != "New"
    edit(model, modelfile=True, overwrite=True)
    assert path.read_text() != mine


def test_one_that_is_saved_during_the_run_stays(model, out):
    path = out.with_suffix(".Modelfile")
    report = requantize(model, out, type="q8_0", modelfile=True, progress=lambda *_: path.write_text("Mine"))
    assert path.read_text() == "Mine" and named(report.modelfile) == ["FROM ./model.gguf"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_max_tensors": 8}, "no split model"),
        ({"outtype": "nvfp4"}, "crashes on NVFP4"),
        ({"outtype": "q8_0", "transform": "hadamard"}, "compute it wrongly"),
        ({"vocab_only": True}, "runs by itself"),
        ({"pooling": "none"}, "--pooling mean, cls or last"),
        ({"modelfile_adapter": "absent.gguf"}, "absent.gguf"),
    ],
)
def test_what_ollama_cannot_run_is_refused_before_any_writing(options, message, clean, out):
    with pytest.raises(Error, match=message):
        convert(clean, out, modelfile=True, **options)
    assert not out.parent.exists()


def test_a_decoder_with_no_head_is_known_by_its_file(folder, out):
    tiny.edit_json(folder / "config.json", architectures=["LlamaModel"])
    tiny.edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    convert(folder, out)
    with pytest.raises(Error, match="no pooling"):
        edit(out, modelfile=True)
    assert edit(out, modelfile=True, pooling="last").warnings == []


def test_a_side_file_goes_into_its_own_models_modelfile(model, adapter, seeing):
    projector = seeing[-1].output
    for source, options, message in [
        (adapter, {}, "gguf-edit MODEL.gguf --modelfile --modelfile-adapter"),
        (projector, {}, "gguf-edit MODEL.gguf --modelfile --modelfile-projector"),
        (model, {"modelfile_projector": adapter}, "is no projector"),
        (model, {"modelfile_projector": projector}, "does not fit"),
        (seeing[0].output, {"modelfile_adapter": adapter}, "does not fit"),
    ]:
        with pytest.raises(Error, match=message):
            edit(source, modelfile=True, **options)


def test_a_projector_that_ollama_takes_for_the_model_is_refused(tmp_path, out):
    with pytest.raises(Error, match="no vision tower"):
        projectors.convert_accepting(projectors.build("qwen2_audio", tmp_path), out, with_mmproj=True, modelfile=True)


def test_an_adapter_that_ollamas_own_engine_refuses_is_refused(server, tmp_path, out):
    adapters.train(base := tiny.build(tmp_path / "base", "qwen3", head_dim=32), tmp_path / "adapter")
    lora = convert_adapter(tmp_path / "adapter", tmp_path / "lora.gguf").output
    with pytest.raises(Error, match="applies no adapter to a qwen3"):
        convert(base, out, modelfile=True, modelfile_adapter=lora)
    convert(base, out)
    (tmp_path / "Modelfile").write_text(f"FROM {out}\nADAPTER {lora}\n")
    with pytest.raises(ollama.OllamaRefuses, match="loras are not yet implemented"):
        server.chat(server.create(tmp_path / "Modelfile"), CHAT)


def test_a_name_that_ollama_would_misread_is_refused(model):
    with pytest.raises(Error, match="not printable"):
        edit(model, model.with_name("a\nSYSTEM b.gguf"), modelfile=True)
    assert list(model.parent.iterdir()) == [model]


def test_each_feature_that_ollama_cannot_match_is_a_warning(model):
    template = "{% for m in messages %}{{ m.content | reverse }}{% endfor %}"
    report = edit(model, modelfile=True, chat_template=template)
    assert ("ollama-differs", "chat") in [(each.code, each.subject) for each in report.diagnostics]


def test_ollama_takes_the_template_and_the_adapter_from_awkward_paths(server, clean, adapter, tmp_path):
    home = tmp_path / 'my "best" café'
    report = convert(clean, home / 'it\'s "m" #1.gguf', modelfile=True)
    plain = server.create(report.modelfile)
    lora = shutil.copy(adapter, tmp_path / "~my lora.gguf")
    tuned = server.create(edit(report.output, modelfile=True, modelfile_adapter=lora).modelfile)
    assert server.prompt(plain, CHAT) == tiny.tokenizer().apply_chat_template(CHAT, tokenize=False)
    one, other = (server.chat(name, CHAT, {"num_predict": 12})["message"] for name in (plain, tuned))
    assert one != other


def test_ollama_shows_an_image_to_the_projector(server, seeing):
    Image.new("RGB", (32, 32), "red").save(png := io.BytesIO(), "PNG")
    name, with_image = (
        server.create(seeing[0].modelfile),
        [CHAT[0] | {"images": [base64.b64encode(png.getvalue()).decode()]}],
    )
    assert "vision" in server.ask("show", {"model": name})["capabilities"]
    without, seen = (server.chat(name, it, {"num_predict": 1})["prompt_eval_count"] for it in (CHAT, with_image))
    assert seen > without


def test_ollama_crashes_on_a_distilbert_until_it_has_a_pooling_and_token_types(server, tmp_path, out):
    config = transformers.DistilBertConfig(vocab_size=7, dim=64, hidden_dim=64, n_layers=1, n_heads=2)
    tiny.randomize(source := transformers.DistilBertModel(config).eval())
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "there"]
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    for each in (source, tokenizer):
        each.save_pretrained(tmp_path / "source")
    request = {"input": "Hello there", "options": {"num_thread": 1}}

    convert(tmp_path / "source", out, outtype="f32")
    report = edit(out, pooled := tmp_path / "mean.gguf", pooling="mean", modelfile=True)
    older = ggufs.without(pooled, tmp_path / "older.gguf", "token_types.weight")
    for path, message in ((out, "--pooling mean, cls or last"), (older, "no token_types")):
        with pytest.raises(Error, match=message):
            edit(path, modelfile=True)
        with pytest.raises(ollama.OllamaRefuses, match="failed to load"):
            server.ask("embed", request | {"model": server.create_from(OllamaSettings(), path)})

    found = server.ask("embed", request | {"model": server.create(report.modelfile)})["embeddings"]
    with torch.no_grad():
        expected = source(torch.tensor([tokenizer("Hello there").input_ids])).last_hidden_state.mean(1)
    assert metrics.distance(np.array(found), (expected / expected.norm()).numpy()) < metrics.ERF_GELU_LIMIT
    assert [each.subject for each in report.diagnostics] == ["tokenizer"]
