"""The model card: its commands are run, its Modelfile is loaded, and the publisher's text must stay."""

import json
import os
import re
import shlex
import socket
import subprocess

import pytest
import yaml

from gguf_tools import Error
from hf2gguf import publish
from hf2gguf.publishing.card_file import CardFile
from tests.support import families, ollama
from tests.support.commands import OLLAMA, TOOLS


@pytest.fixture
def published(folder, tmp_path):
    def go(keys='types = ["q8_0"]', source="tiny", **options):
        recipe = f'schema_version = 3\n[[model]]\nsource = "{source}"\nname = "T"\nverify = "none"\n{keys}'
        (tmp_path / "recipe.toml").write_text(recipe)
        (model,) = publish(tmp_path / "recipe.toml", tmp_path, upload=False, threads=1, **options).models
        assert model.outcome == "done", (model.error, model.builds)
        return model, (tmp_path / "T-GGUF/README.md").read_text()

    return go


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama.serving(tmp_path_factory.mktemp("ollama")) as running:
        yield running


def paste(card, heading, folder, environment):
    """Run the commands under a heading as a user would, who then leaves at once."""
    (block,) = re.findall(rf"{heading}.*?```sh\n(.*?)\n```", card, re.DOTALL)
    for line in block.splitlines():
        brief = " -n 1 -t 1 --single-turn -p Hi --grammar 'root ::= [a-z]+'" if line.startswith("llama-cli") else ""
        path = {"PATH": f"{TOOLS}:{OLLAMA}:{os.environ['PATH']}"}
        options = {"cwd": folder, "env": {**environment, **path}, "capture_output": True, "timeout": 120}
        done = subprocess.run(["sh", "-c", line + brief], input=b"", **options)
        assert done.returncode == 0, (line, done.stderr[-500:])
    return [shlex.split(line) for line in block.splitlines()]


def ask_the_server(card, folder):
    """Start the card's llama-server on a free port, and give the answer to the card's request."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    (program, *flags), request = (
        shlex.split(re.search(rf"^{it} .*", card, re.M)[0]) for it in ("llama-server", "curl")
    )
    patiently = ["--noproxy", "*", "--fail", "--retry", "30", "--retry-delay", "1", "--retry-all-errors"]
    command = [TOOLS / program, *flags, "--port", port, "-t", "1"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            request = [word.replace("8080", port) for word in request]
            return json.loads(subprocess.run([*request, *patiently], capture_output=True, check=True).stdout)
        finally:
            process.terminate()


def test_the_commands_run_the_file_that_runs_everywhere(published, server, tmp_path):
    dist = tmp_path / "T-GGUF"
    _, card = published('types = ["q4_k_m", { type = "q8_0", split_max_tensors = 12 }, "q2_0"]\ncontext_length = 64')
    assert "If in doubt, take [T-Q4_K_M.gguf]" in card  # Ollama reads no parts, and Q2_0 is newer than both runtimes
    assert paste(card, "With llama.cpp", dist, os.environ) == [["llama-cli", "-m", "T-Q4_K_M.gguf"]]
    assert paste(card, "With Ollama", dist, server.environment)[-1] == ["ollama", "run", "t"]
    shown = server.ask("show", {"model": "t"})
    assert shown["template"] == (dist / "template").read_text()
    stops = json.loads((dist / "params").read_text())["stop"]
    assert stops and all(f'"{stop}"' in shown["parameters"] for stop in stops)
    assert not list(dist.glob(".*"))

    _, card = published('types = ["q2_0"]')
    assert "ollama" not in card and not (dist / "T.Modelfile").exists()


def test_types_with_different_templates_share_no_template_file(published, tmp_path):
    model, card = published("types = ['q8_0', { type = 'f16', chat_template = '{{ messages[-1].content }}' }]")
    assert "no files for Ollama" in model.warnings[-1]
    assert "ollama" not in card and not (tmp_path / "T-GGUF/template").exists()


def test_an_embedder_gets_commands_for_embeddings(published, tmp_path):
    _, card = published('types = ["f16"]', source=families.build("bert", tmp_path / "bert"))
    assert not re.search("Prompt format|KL|llama-cli", card)
    assert paste(card, "With llama.cpp", tmp_path / "T-GGUF", os.environ)[0][0] == "llama-embedding"
    (answer,) = ask_the_server(card, tmp_path / "T-GGUF")["data"]
    assert sum(value**2 for value in answer["embedding"]) == pytest.approx(1, abs=1e-3)


def test_a_reranker_gets_commands_for_ranking(published, tmp_path):
    source = "cross-encoder/ms-marco-MiniLM-L6-v2"
    _, card = published('types = ["f16"]\naccept = ["token-types"]', source=source)
    assert not re.search("Prompt format|KL|llama-cli|ollama", card)
    assert [result["index"] for result in ask_the_server(card, tmp_path / "T-GGUF")["results"]] == [0, 1]


def test_a_model_with_no_template_gets_a_command_for_completion(published, folder, tmp_path):
    (folder / "chat_template.jinja").unlink()
    _, card = published()
    assert paste(card, "With llama.cpp", tmp_path / "T-GGUF", os.environ)[0][0] == "llama-completion"


def test_a_folder_with_no_runtime_is_refused(published, tmp_path):
    with pytest.raises(Error, match="neither llama-server nor ollama"):
        published(runtimes=[tmp_path])


def test_the_sources_facts_and_its_prompt_format(published, folder):
    (folder / "README.md").write_text("---\nlicense: mit\npipeline_tag: translation\nlanguage: [en, no]\n---\n")
    _, card = published()
    expected = {"license": "mit", "pipeline_tag": "translation", "language": ["en", "no"], "tags": ["gguf"]}
    assert yaml.safe_load(card.split("---\n")[1]) == expected
    assert "```text\n<|start|>system\n{system_prompt}<|stop|>\n<|start|>user\n{prompt}<|stop|>\n\n```" in card
    dated = '``` {{ strftime_now("%A, %d %b %Y") }}: {{ messages[-1].content }}'
    _, card = published(f"types = ['q8_0']\nchat_template = '{dated}'")
    assert "````text\n``` {date}: {prompt}\n````" in card


def test_a_template_and_the_publishers_own_text(published, tmp_path):
    _, card = published()
    mine = card.replace("tags:\n", "library_name: mine\ntags:\n- extra\n").replace(
        "<!-- gguf", "Above $1 \\1\n\n<!-- gguf"
    )
    (tmp_path / "T-GGUF/README.md").write_bytes((mine + "\n## Below\n").replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "card.md").write_text("---\nlicense: isc\n---\n# Mine\n\n{{files}}\n{{ messages }} {{ runing }}\n")
    for _ in range(2):
        model, card = published('types = ["q4_0"]\ncard_template = "card.md"')
        assert card.count("Above $1 \\1") == 1 and card.endswith("-->\n\n## Below\n") and "Q8_0" not in card
        assert "# Mine\n\n## Files" in card and "{{ messages }} {{ runing }}" in card and "Run it" not in card
        assert yaml.safe_load(card.split("---\n")[1]) == {
            "tags": ["gguf", "extra"],
            "library_name": "mine",
            "license": "isc",
        }
        assert model.warnings == ["The card has no section 'runing', so that stays text. Is it 'running'?"]


def test_an_unmarked_card_keeps_what_was_added_to_it(published, tmp_path):
    (path := tmp_path / "T-GGUF/README.md").parent.mkdir()
    path.write_text("# By hand\n")
    assert "---\n\n# By hand\n\n<!--" in published()[1]
    sentence = "`manifest.json` has the source revision, the options and each file's SHA-256."
    paragraphs = [
        "# Old GGUF",
        "Read this first.",
        "GGUF files of Old. The source states no licence.",
        "| File | Size | Bits per weight | KL divergence | Same top token |\n|---|---|---|---|---|\n| Old | 1 |",
        "Divergence is from the source model, measured in llama.cpp on a short mixed text; lower is better. "
        + sentence,
        "## Runtime\n\nAny llama.cpp that has this architecture.\n\n## Thanks\n\nTo all.",
        "## Run it\n\n```sh\nllama-cli -m Old-Q8_0.gguf\n```\n\nOr so.\n",
    ]
    path.write_text("\n\n".join(paragraphs))
    _, card = published()
    assert "Old" not in card and card.endswith("-->\n\nRead this first.\n\n## Thanks\n\nTo all.\n\nOr so.\n")


@pytest.mark.parametrize(
    ("here", "there", "expected"), [("A", "B", "B"), ("C", "A", "C"), ("C", "C", "C"), ("C", "B", None)]
)
def test_the_text_that_was_changed_wins_and_two_changes_are_refused(here, there, expected, tmp_path):
    class OnTheHub:
        id = "org/T-GGUF"

        def small_file(self, _name):
            (tmp_path / "hub.md").write_text(there)
            return tmp_path / "hub.md"

    def digest_of(text, repository=None, uploaded=None):
        (tmp_path / "README.md").write_text(text)
        card = CardFile(tmp_path, None, [])
        card.uploaded_digest = uploaded
        card.read(repository)
        return card.own_digest

    uploaded = digest_of("A")
    if expected:
        assert digest_of(here, OnTheHub(), uploaded) == digest_of(expected)
    else:
        with pytest.raises(Error, match="changed both in"):
            digest_of(here, OnTheHub(), uploaded)
