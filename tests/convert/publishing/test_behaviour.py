"""A release is tried in the real runtimes, and what they show reaches the manifest and the card."""

import json

import pytest

from hf2gguf import publish
from hf2gguf.publishing import checks
from tests.support import chatting, projectors
from tests.support.commands import OLLAMA, TOOLS

B9222, OLLAMA_24 = "llama.cpp b9222", "Ollama 0.24.0"


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return chatting.build(tmp_path_factory.mktemp("chatty") / "model")


@pytest.fixture
def released(chatty, tmp_path):
    (tmp_path / "text.txt").write_text("The ferry left the island at a quarter past six.")

    def go(keys, runtimes, source=chatty):
        head = f'schema_version = 3\n[[model]]\nsource = "{source}"\nname = "T"\nverify_text = "text.txt"\n'
        (tmp_path / "recipe.toml").write_text(head + keys)
        (model,) = publish(tmp_path / "recipe.toml", tmp_path, upload=False, threads=1, runtimes=runtimes).models
        assert not model.error
        return model

    return go


def behaviour(folder):
    builds = json.loads((folder / "T-GGUF/manifest.json").read_text())["builds"]
    return [{each["runtime"]: each for each in build["behaviour"]} for build in builds]


def test_a_refusal_is_a_no_and_only_what_is_unknown_is_run(released, tmp_path, monkeypatch):
    runs, verify_group = [], checks.verify_group

    def noted(*arguments):
        runs.append([runtime.name for runtime in arguments[-1]])
        return verify_group(*arguments)

    monkeypatch.setattr(checks, "verify_group", noted)
    keys = 'types = ["q8_0"]\nsplit_max_tensors = 8\n'
    released(keys, [TOOLS])
    model = released(keys, [TOOLS, OLLAMA])
    assert model.outcome == "done" and any(f"fails in {OLLAMA_24}, loading" in it for it in model.warnings)
    card = (tmp_path / "T-GGUF/README.md").read_text()
    assert "| yes | **no** |" in card and "loads no split model" in card
    found = behaviour(tmp_path)
    assert {"chat", "tools", "thinking", "stop", "probabilities"} < set(found[0][B9222]["held"])

    released(keys, [TOOLS, OLLAMA])
    released(keys + 'general_description = "New."', [TOOLS, OLLAMA])
    assert runs == [[B9222], [OLLAMA_24]] and behaviour(tmp_path) == found

    model = released(keys + f"chat_template = {json.dumps(chatting.ENDLESS)}", [TOOLS])
    (problem,) = model.builds[0].problems
    assert model.outcome == "check failed" and problem.startswith(f"{B9222}, stop:") and '["runtime-stop"]' in problem


@pytest.mark.sweep
def test_an_accepted_fault_is_published_and_is_no_plain_yes(released, tmp_path):
    keys = f'types = ["q8_0"]\nchat_template = {json.dumps(chatting.ENDLESS)}\naccept = ["runtime-stop"]'
    model = released(keys, [TOOLS])
    assert model.outcome == "done" and not any("runtime-stop" in it for it in model.warnings)
    assert list(behaviour(tmp_path)[0][B9222]["accepted"]) == ["stop"]
    assert "| yes |" not in (tmp_path / "T-GGUF/README.md").read_text()


@pytest.mark.sweep
def test_a_projector_is_shown_an_image(released, tmp_path, unresized):
    keys = 'types = ["f16"]\nmmproj = true\naccept = ["image-padding", "dropped-patch"]'
    model = released(keys, [TOOLS], projectors.build("llava", tmp_path))
    assert model.outcome == "done" and behaviour(tmp_path)[1][B9222]["held"] == ["loading", "image"]


@pytest.mark.sweep
def test_a_folder_with_only_llama_cli_gives_a_warning(released, tmp_path):
    (tmp_path / "llama-cli").symlink_to(TOOLS / "llama-cli")
    model = released('types = ["q8_0"]', [tmp_path])
    assert model.outcome == "done" and any("has no llama-server" in it for it in model.warnings)
    assert behaviour(tmp_path) == [{}]
