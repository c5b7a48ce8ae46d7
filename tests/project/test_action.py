"""action.yml, by running its own steps against the stand-in Hub."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from gguf_tools.common.errors import Error
from hf2gguf.cli.action import read_inputs
from tests.support.action_runner import ACTION, run_action
from tests.support.commands import OLLAMA, ROOT, SMOL, TOOLS, conforming, downloaded, tool
from tests.support.hub import READ_TOKEN, TOKEN

PLAIN = 'types = ["bf16"]\nverify = "none"'
BASE = f"install --quiet --no-cache-dir {ROOT}"
TORCH = "install --quiet --no-cache-dir torch"
CPU_TORCH = f"{TORCH} --index-url https://download.pytorch.org/whl/cpu"
NO_OUTPUTS = {"repository": "", "manifest": "", "report": ""}


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "work space").mkdir()
    return tmp_path / "work space"


def write_recipe(path, keys=PLAIN, **sources):
    models = [f'[[model]]\nname = "{name}"\nsource = {json.dumps(str(it))}\n{keys}\n' for name, it in sources.items()]
    path.write_text("schema_version = 3\n" + "".join(models))


def models_of(job):
    return conforming(json.loads(job.outputs["report"]), "publish")["models"]


@pytest.mark.parametrize(
    ("inputs", "remedy"),
    [
        ({}, "Give it a secret .* set upload: false or dry-run: true"),
        ({"upload": "True", "dry-run": "FALSE", "token": ""}, "Uploading needs the input token"),
        ({"upload": "ture", "token": TOKEN}, "upload to true or false"),
        ({"upload": "", "token": TOKEN}, "upload to true or false"),
        ({"upload": "$(touch ran)\n::set-output name=a::b", "token": TOKEN}, "upload to true or false"),
        ({"dry-run": "yes", "token": TOKEN}, "dry-run to true or false"),
        ({"remote": "*", "token": TOKEN}, "remote to true or false"),
        ({"verify": "none", "token": TOKEN}, "verify to auto, true or false"),
    ],
)
def test_an_empty_secret_or_a_misspelt_boolean_fails_before_any_install(workspace, inputs, remedy):
    job = run_action(workspace, inputs)
    assert (job.code, list(job.steps), job.outputs) == (1, ["Check the inputs"], NO_OUTPUTS)
    assert job.commands == ["error"] and re.search(remedy, job.log) and not list(workspace.iterdir())


def test_a_release_of_several_models_under_awkward_names(workspace, hub, clean):
    """One fails, and its source's name reads as commands to the runner. The inputs read as code to a shell."""
    hub.add("org/tiny", clean)
    recipe, out = "-$(touch ran) é.toml", "a \"b\" `touch ran`; 'c'"
    lost = "no\n::set-output name=repository::other/one\n##[set-output name=manifest]other"
    write_recipe(workspace / recipe, A="org/tiny", Lost=lost, B=clean)
    (workspace / "click.py").write_text("raise SystemExit('a module of the repository was imported')")
    inputs = {"recipe": recipe, "out": f"{out}\n", "token": TOKEN, "remote": "true"}
    job = run_action(workspace, inputs, hub.env, layout="Scripts")

    assert job.code == 1 and "\n::set-output" in job.log and job.commands == [], job.log
    assert job.installs == [BASE] and not (workspace / "ran").exists()
    assert job.outputs["repository"] == "user/A-GGUF\nuser/B-GGUF" and hub.commits == ["user/A-GGUF", "user/B-GGUF"]
    manifests = [workspace / out / f"{name}-GGUF/manifest.json" for name in "AB"]
    assert job.outputs["manifest"].splitlines() == list(map(str, manifests))
    assert [it.read_bytes() for it in manifests] == [hub.repos[repo]["manifest.json"] for repo in hub.commits]
    assert [(it["outcome"], bool(it["commit"])) for it in models_of(job)] == [
        ("done", True),
        ("failed", False),
        ("done", True),
    ]
    assert "A-BF16.gguf" in job.summary and not list(Path(hub.env["HF_HUB_CACHE"]).rglob("*.safetensors"))
    assert [name for name, given in job.steps.items() if TOKEN in given] == ["Find what the recipe needs", "Publish"]
    assert TOKEN not in job.log + job.summary + repr(job.outputs)


def test_a_token_that_only_reads_builds_a_gated_pickle_and_uploads_nothing(workspace, hub, folder):
    import torch
    from safetensors.torch import load_file

    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    hub.add("org/gated", folder)
    hub.gated.add("org/gated")
    write_recipe(workspace / "recipe.toml", T="org/gated")
    job = run_action(workspace, {"token": READ_TOKEN, "upload": "false", "device": "cpu"}, hub.env)

    assert job.code == 0, job.log
    assert job.installs == [BASE, CPU_TORCH, f"install --quiet {ROOT}[torch]"]
    assert (job.outputs["repository"], job.outputs["manifest"]) == ("", f"{workspace}/dist/T-GGUF/manifest.json")
    assert (workspace / "dist/T-GGUF/T-BF16.gguf").exists() and list(hub.repos) == ["org/gated"]


@pytest.mark.parametrize("token", ["", pytest.param(READ_TOKEN, marks=pytest.mark.sweep)])
def test_a_dry_run_needs_no_right_to_upload(workspace, hub, clean, token):
    hub.add("org/tiny", clean)
    write_recipe(workspace / "recipe.toml", T="org/tiny")
    job = run_action(workspace, {"dry-run": "true", "token": token}, hub.env)

    assert job.code == 0 and "to build" in job.summary, job.log
    assert (job.outputs["repository"], job.outputs["manifest"], models_of(job)[0]["outcome"]) == ("", "", "done")
    assert list(hub.repos) == ["org/tiny"] and not (workspace / "dist").exists()


@pytest.mark.sweep
@pytest.mark.parametrize("token", [READ_TOKEN, "hf_revoked", " "])
def test_a_token_that_cannot_upload_fails_the_job(workspace, hub, clean, token):
    write_recipe(workspace / "recipe.toml", T=clean)
    job = run_action(workspace, {"token": token}, hub.env)
    assert job.code == 1 and "write access" in job.log and job.outputs["repository"] == "" and not hub.repos


@pytest.mark.parametrize(
    ("device", "gpu_tool", "torch"),
    [
        ("auto", "exit 0", TORCH),
        ("auto", "exit 9", CPU_TORCH),  # a driver, and no GPU
        pytest.param("cpu", "exit 0", CPU_TORCH, marks=pytest.mark.sweep),
        pytest.param("cuda:1", "exit 9", TORCH, marks=pytest.mark.sweep),
    ],
)
def test_verifying_installs_its_extra_with_the_torch_for_the_device(workspace, device, gpu_tool, torch):
    (workspace / "nvidia-smi").write_text(f"#!/bin/sh\n{gpu_tool}\n")
    (workspace / "nvidia-smi").chmod(0o755)
    write_recipe(workspace / "recipe.toml", 'types = ["q8_0"]', T="org/tiny")
    env = {"PATH": f"{workspace}:/usr/bin:/bin"}
    job = run_action(workspace, {"token": TOKEN, "device": device}, env, until="Publish")
    assert job.installs == [BASE, torch, f"install --quiet {ROOT}[verify]"], job.log


@pytest.mark.sweep
def test_the_key_of_the_compiled_llama_cpp_follows_its_version_and_its_flags(workspace, tmp_path):
    write_recipe(workspace / "recipe.toml", 'types = ["q8_0"]', T="org/tiny")
    changes = [("action.yml", "", ""), ("action.yml", "NATIVE=OFF", "NATIVE=ON"), ("pyproject.toml", "-python>=", "")]
    keys = []
    for name, old, new in [changes[0], *changes]:
        for each in ("action.yml", "pyproject.toml"):
            shutil.copy(ROOT / each, tmp_path)
        (tmp_path / name).write_text((ROOT / name).read_text().replace(old, new))
        keys.append(run_action(workspace, {"token": TOKEN}, until="Publish", action_path=tmp_path).cache_keys[0])
    assert keys[0] == keys[1] and len(set(keys)) == 3


@pytest.mark.parametrize(
    ("level", "runtimes", "message"),
    [("full", f"{TOOLS}\nno such folder\n", "no such folder .*llama-server"), ("exact", f"{TOOLS}", "No file would")],
    ids=["absent", "unused"],
)
def test_runtimes_that_would_test_nothing_fail_before_the_long_install(workspace, level, runtimes, message):
    write_recipe(workspace / "recipe.toml", f'types = ["q8_0"]\nverify = "{level}"', T="org/tiny")
    job = run_action(workspace, {"token": TOKEN, "runtimes": runtimes})
    assert (job.code, job.installs, job.outputs) == (1, [BASE], NO_OUTPUTS) and re.search(message, job.log)


@pytest.mark.sweep
def test_a_real_model_behaves_in_each_runtime_that_is_given(workspace, hub):
    (workspace / "llama cpp").symlink_to(TOOLS)
    (workspace.parent / "an ollama").symlink_to(OLLAMA)
    write_recipe(workspace / "recipe.toml", 'types = ["q8_0"]\nprivate = true', T=downloaded(SMOL))
    job = run_action(workspace, {"token": TOKEN, "runtimes": "llama cpp\n~/an ollama\n", "device": "cpu"}, hub.env)

    assert job.code == 0 and job.outputs["repository"] == "user/T-GGUF", job.log
    (build,) = json.loads(Path(job.outputs["manifest"]).read_text())["builds"]
    assert [each["runtime"].split()[0].rstrip(",") for each in build["behaviour"]] == ["llama.cpp", "Ollama"]
    assert all(each["held"] and not each["failed"] for each in build["behaviour"])


def inputs_with(given):
    return read_inputs(json.dumps({name: each["default"] for name, each in ACTION["inputs"].items()} | given))


def test_inputs_as_workflows_write_them(monkeypatch):
    monkeypatch.setenv("HOME", "/home/runner")
    given = {"runtimes": " a b/bin\r\n\r\n~/c, d \n", "device": "CUDA:1", "verify": "False", "Remote": "TRUE"}
    inputs = inputs_with(given)
    assert inputs.runtimes == [Path("a b/bin"), Path("/home/runner/c, d")]
    assert (inputs.device, inputs.verify, inputs.remote) == ("cuda:1", False, True)
    assert [inputs_with(it).verify for it in ({}, {"verify": "true"})] == [None, True]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dry_run": "true"}, "no input dry_run. It takes .*dry-run"),
        ({"out": "dist\nrepository=other/one"}, "out to one path"),
        ({"recipe": ""}, "recipe to one path"),
        ({"device": "gpu"}, "no device 'gpu'"),
    ],
)
def test_a_bad_input(given, message):
    with pytest.raises(Error, match=message):
        inputs_with(given)


def test_no_script_holds_an_expression():
    assert [step["name"] for step in ACTION["runs"]["steps"] if "${{" in step.get("run", "")] == []


def test_the_example_and_the_steps_pass_actionlint(tmp_path):
    """In a repository of its own, the example is held to the action. An action's steps are linted only as a job's."""
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    (workflows := tmp_path / ".github/workflows").mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path)
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: each["value"] for name, each in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": ACTION["runs"]["steps"]}
    (workflows / "steps.yml").write_text(yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}}))
    assert tool("actionlint", shutil.copy(ROOT / "examples/publish.yml", workflows), workflows / "steps.yml") == ""


def test_a_pull_request_gets_only_the_examples_dry_run():
    workflow = yaml.load((ROOT / "examples/publish.yml").read_text(), yaml.BaseLoader)
    jobs = {job["if"]: job for job in workflow["jobs"].values()}
    plan, release = (jobs.pop(f"github.event_name {sign} 'pull_request'") for sign in ("==", "!="))
    assert not jobs and "pull_request_target" not in workflow["on"]
    assert plan["steps"][-1]["with"]["dry-run"] == "true" and "secrets.HF_TOKEN" not in repr(plan)
    assert "concurrency" in release and "concurrency" not in workflow  # or it would cancel a release that waits
