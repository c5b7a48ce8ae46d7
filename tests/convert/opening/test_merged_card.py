"""What a merge's file says of its licence and its base, from cards as PEFT and authors write them."""

import json
import shutil

import pytest

from hf2gguf import convert
from tests.support import adapters, ggufs, tiny

BASE = {"license": "other", "license_name": "acme", "license_link": "https://acme.org/l", "language": ["de"]}
LICENSE = {f"general.{key.replace('_', '.')}": value for key, value in BASE.items() if key != "language"}
URL = "general.base_model.0.repo_url"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("secret")
    adapters.train(tiny.build(home / "base"), home / "adapter")
    return home


@pytest.fixture
def merged(trained, tmp_path, out):
    """Convert with these cards. PEFT's own stays unless another is given."""
    adapter = shutil.copytree(trained / "adapter", tmp_path / "adapter")

    def keys(own=None, base=BASE, at="base", named=None):
        folder = shutil.copytree(trained / "base", tmp_path / at)
        for side, card in ((adapter, own), (folder, base)):
            if card is not None:
                (side / "README.md").write_text(f"---\n{card if isinstance(card, str) else json.dumps(card)}\n---\n")
        if named:
            tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=named)
        convert(adapter, out, base=folder, vocab_only=True)
        return {key: value for key, value in ggufs.keys(out).items() if key.startswith("general.")}

    return keys


def license_in(keys):
    return {key: value for key, value in keys.items() if "license" in key}


def test_pefts_card_leaves_the_licence_to_the_base_and_leaks_no_path(merged, trained):
    assert str(trained) in (trained / "adapter/README.md").read_text()
    keys = merged(base=BASE | {"model_name": "Base", "model_creator": "Acme"})
    assert license_in(keys) == LICENSE and keys["general.languages"] == ["de"]
    assert "secret" not in str(keys) and "Acme" not in str(keys) and URL not in keys


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"license": "mit"}, {"general.license": "mit"}),
        ({"license": "other", "license_name": "mine"}, {"general.license": "other", "general.license.name": "mine"}),
        ({"license": "other"}, LICENSE),
        ({"license": "unknown"}, LICENSE),
        ({"licence": "license"}, LICENSE),  # as TRL writes it
        ("license: [", LICENSE),
    ],
)
def test_the_adapters_licence_wins_whole_if_it_states_one(own, expected, merged):
    assert license_in(merged(own)) == expected


def test_a_broken_card_of_the_base_leaves_the_adapters(merged):
    assert license_in(merged({"license": "mit"}, "license: [")) == {"general.license": "mit"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"at": "models--org--Base/snapshots/0123"}, "org/Base"),
        ({"named": "org/Base"}, "org/Base"),
        ({"named": "org/4bit", "own": {"base_model": "org/4bit"}, "at": "models--org--Base/snapshots/0"}, "org/Base"),
        ({"named": "org/Base", "own": {"base_model": "me/Mine"}}, "me/Mine"),
        ({"named": "work/secret", "at": "work/secret", "base": {"base_model": "org/Parent"}}, "org/Parent"),
    ],
    ids=["the Hub's cache", "a local copy", "another than it was trained on", "the author's", "a local fine-tune"],
)
def test_the_base_is_named_by_its_hub_id(settings, expected, merged):
    keys = merged(**settings)
    assert (keys["general.base_model.count"], keys[URL]) == (1, f"https://huggingface.co/{expected}")


def test_a_peft_model_in_memory_keeps_them_too(trained, tmp_path, out):
    base = shutil.copytree(trained / "base", tmp_path / "models--org--Base/snapshots/0123")
    (base / "README.md").write_text(f"---\n{json.dumps(BASE)}\n---\n")
    convert(adapters.adapted(tiny.load(base)), out, tokenizer=tiny.tokenizer(), vocab_only=True)
    keys = {key: value for key, value in ggufs.keys(out).items() if key.startswith("general.")}
    assert license_in(keys) == LICENSE and keys[URL] == "https://huggingface.co/org/Base"
    assert tmp_path.name not in str(keys) and "0123" not in str(keys)
