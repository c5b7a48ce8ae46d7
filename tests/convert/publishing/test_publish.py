import hashlib
import json
import shutil
import sys
import tomllib

import pytest
import yaml

from gguf_tools import Error
from hf2gguf import publish
from hf2gguf.publishing import release
from tests.support import tiny
from tests.support.commands import ROOT, SMOL, conforming, run, run_json
from tests.support.hub import READ_TOKEN, TOKEN

# The command as it is without the verify extra, which would take most of each test's time.
WITHOUT_EXTRA = """
import sys
from hf2gguf.publishing import release
from hf2gguf.cli.publish import main
release._VERIFY_NEEDS = ("a_module_that_is_not_installed",)
main(sys.argv[1:])
"""


def recipe_with(tmp_path, *models):
    tables = [{"source": "org/tiny", "name": "Tiny", "types": ["q8_0", "q4_0"]} | model for model in models]
    text = "".join(
        "[[model]]\n" + "".join(f"{key} = {json.dumps(it)}\n" for key, it in table.items()) for table in tables
    )
    (tmp_path / "recipe.toml").write_text(text)
    return tmp_path / "recipe.toml"


@pytest.fixture
def publishing(hub, clean, tmp_path):
    hub.add("org/tiny", clean)

    def go(*flags, models=({},), token=TOKEN, code=0):
        arguments = [recipe_with(tmp_path, *models), "--out", tmp_path / "dist", "--json", "--verbose", *flags]
        done = run(sys.executable, "-c", WITHOUT_EXTRA, *arguments, env=hub.env | {"HF_TOKEN": token}, code=code)
        written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        assert token not in done.stdout + done.stderr and token.encode() not in written
        return conforming(json.loads(done.stdout), "publish")["models"]

    return go


def states(model):
    return [build["found"] for build in model["builds"]]


def test_the_example_recipe_end_to_end(tmp_path):
    flags = ["--out", tmp_path, "--no-upload", "--summary", tmp_path / "summary.md"]
    assert "ready in" in run("gguf-publish", ROOT / "examples/recipe.toml", *flags).stdout
    folder = tmp_path / "Smol-GGUF"
    assert {path.name for path in folder.iterdir()} == {
        "Smol-Q8_0.gguf",
        "Smol-Q4_K_M.gguf",
        "README.md",
        "manifest.json",
        "Smol-divergence.png",
        *("Smol.Modelfile", "template", "params"),
    }
    manifest = conforming(json.loads((folder / "manifest.json").read_text()), "manifest")
    for build in manifest["builds"]:
        assert (
            build["files"][0]["sha256"] == hashlib.sha256((folder / build["files"][0]["name"]).read_bytes()).hexdigest()
        )
        assert (
            build["checks"] == ["gguf-check", "gguf-verify"]
            and f"| {build['mean_kld']:.2g} |" in (folder / "README.md").read_text()
        )
    front = yaml.safe_load((folder / "README.md").read_text().split("---\n")[1])
    origin = {"base_model": SMOL, "base_model_relation": "quantized", "license": "apache-2.0"}
    assert front == origin | {"pipeline_tag": "text-generation", "language": ["en"], "tags": ["gguf"]}
    assert "Smol-Q4_K_M.gguf" in (tmp_path / "summary.md").read_text()
    conforming(tomllib.loads((ROOT / "examples/recipe.toml").read_text()), "recipe")


def test_a_release_is_one_commit_and_a_rerun_does_only_what_is_stale(publishing, hub, tmp_path):
    assert states(publishing("--dry-run")[0]) == ["missing"] * 2
    assert "user/Tiny-GGUF" not in hub.repos and not (tmp_path / "dist").exists()
    publishing()
    built = {path.name: path.read_bytes() for path in (tmp_path / "dist/Tiny-GGUF").iterdir()}
    assert hub.repos["user/Tiny-GGUF"] == built and len(hub.commits) == 1 and hub.count("PUT") > 2

    for place in ("dist", "hub-home"):  # a fresh runner
        shutil.rmtree(tmp_path / place)
    hub.requests.clear()
    assert states(publishing()[0]) == ["published"] * 2
    assert len(hub.commits) == 1 and not hub.count("safetensors")

    assert states(publishing(models=[{"types": ["q8_0", "q5_0"], "remote": True}])[0]) == ["published", "missing"]
    assert {name for name in hub.repos["user/Tiny-GGUF"] if "gguf" in name} == {"Tiny-Q8_0.gguf", "Tiny-Q5_0.gguf"}
    hub.repos["org/tiny"]["README.md"] = b"A new revision."
    assert states(publishing("--dry-run", models=[{"types": ["q8_0"]}])[0]) == ["missing"]


def test_faults_are_retried_and_a_failed_upload_resumes(publishing, hub, tmp_path):
    hub.fail("POST .*commit", 400)
    assert "a rerun only uploads" in publishing(code=1)[0]["error"]
    hub.faults.clear()
    hub.large_files.popitem()
    for request, outcome in [
        ("whoami", 429),
        ("PUT", 503),
        ("batch", "drop"),
        ("POST .*commit", 500),
        ("POST .*commit", "drop"),
    ]:
        hub.fail(request, outcome, times=1)
    assert states(publishing()[0]) == ["built"] * 2
    assert len(hub.commits) == 1 and not any(it["times"] for it in hub.faults)
    assert hub.repos["user/Tiny-GGUF"] == {path.name: path.read_bytes() for path in tmp_path.glob("dist/Tiny-GGUF/*")}


@pytest.mark.parametrize("token", [READ_TOKEN, "hf_unknown_token"])
def test_a_refused_token_stops_it_before_any_work(publishing, hub, token):
    hub.repos["user/Tiny-GGUF"] = {}
    assert "refuses the token" in publishing(token=token, code=1)[0]["error"]
    assert not hub.count("org/tiny")


def test_one_failure_does_not_stop_the_others(publishing, hub):
    first, second = publishing(
        models=[{"source": "org/absent", "name": "Gone"}, {"repo": "team/x", "split_max_size": "1M"}], code=1
    )
    assert (
        "org/absent" in first["error"] and second["commit"] and "Tiny-Q8_0-00001-of-00002.gguf" in hub.repos["team/x"]
    )


def test_a_file_that_fails_is_never_uploaded(hub, clean, tmp_path):
    recipe = recipe_with(tmp_path, {"source": str(clean), "max_kld": 0.005})
    report = run_json(
        "gguf-publish", recipe, "--out", tmp_path / "dist", env=hub.env | {"HF_TOKEN": TOKEN}, code=3, schema="publish"
    )
    assert [bool(build["problems"]) for build in report["models"][0]["builds"]] == [False, True]
    assert not hub.commits and not hub.large_files and not (tmp_path / "dist/Tiny-GGUF/manifest.json").exists()


def test_what_makes_a_file_stale(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(release, "_VERIFY_NEEDS", ("a_module_that_is_not_installed",))
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: '<script>[x](http://a.b)\n\n  # y'\n---\n")

    def found(**options):
        (model,) = publish(
            recipe_with(tmp_path, {"source": "tiny", "types": ["q8_0"]} | options), tmp_path / "dist", upload=False
        ).models
        return model.builds[0].found

    assert [found(), found()] == ["missing", "built"]
    card = (tmp_path / "dist/Tiny-GGUF/README.md").read_text().split("---\n", 2)[2]
    assert "<script" not in card and "[x]" not in card and "\n# y" not in card and "&#60;script" in card
    assert str(tmp_path) not in card + (tmp_path / "dist/Tiny-GGUF/manifest.json").read_text()
    with (tmp_path / "dist/Tiny-GGUF/Tiny-Q8_0.gguf").open("r+b") as file:
        file.write(b"oops")
    assert [found(), found(output_tensor_type="f16"), found(output_tensor_type="f16"), found()] == [
        "missing",
        "missing",
        "built",
        "missing",
    ]
    tiny.edit_json(folder / "generation_config.json", top_k=5)
    assert found() == "missing"
    monkeypatch.setattr("gguf_tools.common.version.OUTPUT_VERSION", -1)
    assert [found(), found()] == ["missing", "built"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"typs": []}, "typs"),
        ({"types": ["q9"]}, "'q9' is no type"),
        ({"name": "../x"}, "name"),
        ({"split_max_size": "big"}, "not a size"),
    ],
)
def test_a_bad_recipe(tmp_path, model, message):
    with pytest.raises(Error, match=message):
        publish(recipe_with(tmp_path, model), tmp_path, upload=False)


@pytest.mark.parametrize("name", ["recipe.toml", "tiny/config.json"])
def test_the_summary_is_never_added_to_an_input(folder, tmp_path, name):
    recipe = recipe_with(tmp_path, {"source": "tiny"})
    before = (tmp_path / name).read_bytes()
    flags = ["--no-upload", "--out", tmp_path / "dist", "--summary", tmp_path / name]
    assert "also an input" in run("gguf-publish", recipe, *flags, code=1).stderr
    assert (tmp_path / name).read_bytes() == before
