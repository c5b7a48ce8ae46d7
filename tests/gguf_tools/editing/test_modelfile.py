"""`--modelfile`: where the file goes, what it names, what it never replaces, and what it refuses."""

import shutil

import pytest

from gguf_tools import Error, edit, requantize
from hf2gguf import convert, convert_adapter
from tests.support import adapters, ggufs, projectors, tiny
from tests.support.commands import invoke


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
    folder = projectors.build("idefics3", tmp_path_factory.mktemp("seeing"))
    output = folder.with_name("v-{ftype}.gguf")
    return projectors.convert_accepting(folder, output, outtype=["f16", "q8_0"], with_mmproj=True, modelfile=True)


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


def test_a_name_that_ollama_would_misread_is_refused(model):
    with pytest.raises(Error, match="not printable"):
        edit(model, model.with_name("a\nSYSTEM b.gguf"), modelfile=True)
    assert list(model.parent.iterdir()) == [model]
