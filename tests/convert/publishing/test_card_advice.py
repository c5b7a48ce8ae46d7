"""What a card advises and claims, given a manifest. The one that 14ffffa wrote stands for any, with no file at hand."""

import json
import re

import pytest

from hf2gguf.publishing.card import Card
from hf2gguf.publishing.card_sections import sections_of
from hf2gguf.publishing.companions import companions
from hf2gguf.publishing.manifest import Manifest, Origin, read_manifest
from hf2gguf.publishing.provenance import Provenance
from hf2gguf.reports import RuntimeVerdict
from tests.support.commands import ROOT

pytestmark = pytest.mark.quick

B9222, OLLAMA = "llama.cpp b9222", "Ollama 0.24.0"


@pytest.fixture
def manifest(monkeypatch):
    monkeypatch.setattr(Card, "points", {})  # drawing would take most of the time
    return read_manifest(Manifest, ROOT / "tests/data/release-14ffffa/dist/Tiny-GGUF/manifest.json", [])


def card_of(manifest):
    return Card(manifest, "me/Tiny-GGUF", Provenance(), 8192, [])


def files_in(text):
    return set(re.findall(r"Tiny-[\w.-]+\.gguf", text))


@pytest.mark.parametrize("scale", [1, 10**5])
@pytest.mark.parametrize("failing", [None, B9222, OLLAMA])
def test_it_runs_the_file_that_it_recommends(scale, failing, manifest):
    for file in manifest.files:
        file.size_bytes *= scale
    (q8_0,) = (build for build in manifest.builds if build.label == "Q8_0")
    q8_0.behaviour = [RuntimeVerdict(runtime=failing, failed={"loading": "No."})] if failing else []
    card = card_of(manifest)
    sections, name = sections_of(card), card.recommended.files[0].name
    advice, table = sections["choosing"].split("| From")
    assert name == ("Tiny-Q8_0.gguf" if scale == 1 and not failing else "Tiny-6.5bpw.gguf")
    assert files_in(advice) == files_in(sections["running"]) == {name} <= files_in(table)
    assert f"-hf me/Tiny-GGUF:{card.recommended.label}\n" in sections["running"]
    assert f"ollama run hf.co/me/Tiny-GGUF:{name}\n" in sections["running"]
    assert files_in(companions(card)["Tiny.Modelfile"].decode()) == {name}


def test_yes_is_only_for_behaviour_that_held(manifest):
    assert manifest.builds[0].runtimes and "yes" not in sections_of(card_of(manifest))["runtimes"]
    verdicts = [
        RuntimeVerdict(runtime=B9222, held=["loading", "stop", "mtp"], mtp_acceptance=0.62),
        RuntimeVerdict(runtime=B9222, held=["loading"], failed={"stop": "It never <ends>"}),
        RuntimeVerdict(runtime=B9222, held=["loading"], not_checked={"tokens": "No source."}),
        RuntimeVerdict(runtime=B9222, held=["loading", "chat"], accepted={"tools": "They are left out."}),
    ]
    for build, verdict in zip(manifest.builds, verdicts, strict=True):
        build.behaviour = [verdict]
    text = sections_of(card_of(manifest))["runtimes"]
    assert re.findall(r"\.gguf` \| (.*) \|", text) == [
        "yes; 62% of drafted tokens accepted",
        "**no**",
        "loads, not compared",
        "partly: not the prompt with tools",
    ]
    assert "**fails** in the end of a turn: It never &#60;ends&#62;." in text and "They are left out." in text


@pytest.mark.parametrize(
    ("private", "bases", "relation"),
    [
        ([], ["org/lora", "org/base"], "merge"),
        (["org/lora"], "org/base", "finetune"),
        (["org/lora", "org/base"], None, None),
    ],
)
def test_a_merge_names_those_of_its_parts_that_are_public(private, bases, relation, manifest):
    manifest.source, manifest.base = (Origin(name=it, is_on_hub=True, revision="a") for it in ("org/lora", "org/base"))
    manifest.about.base_models = ["org/base"]
    card = Card(manifest, None, Provenance(private=frozenset(private)), 8192, [])
    assert (card.fields().get("base_model"), card.fields().get("base_model_relation")) == (bases, relation)
    assert not any(name in "".join(sections_of(card).values()) for name in private)


def test_ollamas_files_come_from_the_manifest(manifest):
    about = manifest.about
    about.ollama_template, about.ollama_parameters = "é {{ .Prompt }}\n", {"stop": ['<"end">'], "temperature": 0.6}
    about.ollama_unmatched = {"tools": "It shows no tools."}
    card = card_of(Manifest.model_validate_json(manifest.text()))
    files = companions(card)
    assert files["template"].decode() == about.ollama_template
    assert json.loads(files["params"]) == about.ollama_parameters
    assert "- **tools**: It shows no tools." in sections_of(card)["running"]


@pytest.mark.parametrize("use", ["embedding", "ranking"])
def test_an_encoder_has_no_talk_of_chats_or_divergence(use, manifest):
    manifest.about = manifest.about.model_copy(update={"use": use, "prompt_format": None, "cache_bytes_per_token": 0})
    for build in manifest.builds:
        build.mean_kld, build.top1_agreement, build.embedding_error = None, None, build.mean_kld
    text = "".join(sections_of(card_of(manifest)).values())
    assert not re.search("KL|top token|llama-cli|cache|[Pp]rompt", text) and "| 0.0016 |" in text
