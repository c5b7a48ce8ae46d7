"""What a release takes from its sources: their licences, their card's facts, and nothing that is not published."""

import json
import shutil

import pytest
import yaml

from gguf_tools import Error
from hf2gguf import publish
from hf2gguf.checkpoint.folder import LocalFolder
from hf2gguf.publishing.hub_metadata import licence_fields, refusals
from hf2gguf.publishing.licence_files import licence_beside, licence_files
from tests.support.commands import CHECKPOINTS
from tests.support.releases import recipe_in

pytestmark = pytest.mark.quick


@pytest.fixture
def source(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "modelopt-llama-mixed", tmp_path / "secret-run")
    for template in folder.glob("chat_template*"):
        template.unlink()  # rendering it would take most of the time
    return folder


@pytest.fixture
def release(source, tmp_path):
    def go(keys="", source="secret-run", **options):
        recipe = recipe_in(tmp_path, f'verify = "none"\ntypes = ["auto"]\n{keys}', source)
        (model,) = publish(recipe, tmp_path, upload=False, threads=1, **options).models
        if model.error:
            return model, None, None
        _, front, body = (tmp_path / "T-GGUF/README.md").read_text().split("---\n", 2)
        return model, yaml.safe_load(front), body

    return go


def folder_with(path, files):
    for name, text in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    return LocalFolder(path)


def test_lists_stay_lists_and_what_the_source_drops_goes(release, source, tmp_path):
    stated = {
        "license": ["mit", "other"],
        "license_name": "acme-1.0",
        "base_model": ["org/a", "org/B-7b"],
        "language": ["no", "en"],
        "datasets": ["org/data_set", "ms_marco"],
    }
    card = yaml.safe_dump(stated | {"license_link": "./legal/terms.txt"})
    folder_with(source, {"README.md": f"---\n{card}---\n", "legal/terms.txt": "Terms."})
    folder_with(source, {"NOTICE": "Notice.\r\n", "USE_POLICY.md": "Policy.", "license_plates.txt": "Data."})
    _, front, body = release('repo = "me/T"')
    link = "https://huggingface.co/me/T/blob/main/terms.txt"
    assert front == stated | {"base_model_relation": "merge", "license_link": link, "tags": ["gguf"]}
    copies = json.loads((tmp_path / "T-GGUF/manifest.json").read_text())["other_files"]
    assert set(copies) - {"params", "T.Modelfile"} == {"terms.txt", "NOTICE", "USE_POLICY.md"}
    assert (tmp_path / "T-GGUF/NOTICE").read_bytes() == b"Notice.\r\n" and "[NOTICE](NOTICE)" in body
    assert "licences apply: mit, acme-1.0." in body

    for name in ("README.md", "NOTICE", "USE_POLICY.md"):
        (source / name).unlink()
    _, front, body = release('repo = "me/T"')
    assert front == {"tags": ["gguf"]} and "states no licence" in body
    assert not any((tmp_path / "T-GGUF" / name).exists() for name in ("terms.txt", "NOTICE", "USE_POLICY.md"))


def test_a_sources_values_are_put_as_the_hub_takes_them(release, source):
    stated = "license: Acme Terms\nlicense_link: MISSING\nlanguage: [en-US, English, EN]\nbase_model: Our big one\n"
    (source / "README.md").write_text(f"---\n{stated}---\n")
    model, front, _ = release()
    assert front == {"license": "other", "license_name": "acme-terms", "language": ["en"], "tags": ["gguf"]}
    assert {"licence-renamed", "licence-link"} <= {each.code for each in model.diagnostics}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [("Apache 2.0", "apache-2.0"), ("MIT,cc-by-nc-sa-4.0", ["mit", "cc-by-nc-sa-4.0"]), ("openrail++", "openrail++")],
)
def test_a_listed_licence_keeps_its_id(stated, expected):
    assert licence_fields({"license": stated}) == {"license": expected, "license_name": ""}


@pytest.mark.parametrize(
    "line",
    [
        "license: MIT",
        "license: [mit, mine]",
        "license_name: My Terms",
        "license_link: see the website",
        "base_model: /home/me/run",
        "base_model: [org/a, Our big one]",
        "base_model_relation: distilled",
        "language: en-US",
        "datasets: [{name: a}]",
    ],
)
def test_what_the_hub_refuses_is_found(line):
    assert [key for key, _ in refusals(yaml.safe_load(line))] == [line.partition(":")[0]]


@pytest.mark.parametrize("dry_run", [False, True])
def test_bad_front_matter_stops_a_run_before_any_work(dry_run, release, tmp_path):
    card = tmp_path / "T-GGUF/README.md"
    folder_with(card.parent, {card.name: (text := "---\nlanguage: [en, English]\n---\nMine.\n")})
    model, _, _ = release(dry_run=dry_run)
    assert "'English'" in model.error and str(card) in model.error
    assert list(card.parent.iterdir()) == [card] and card.read_text() == text


def test_only_what_a_reader_can_get_is_cited(release, source, hub, monkeypatch):
    hub.serve_this_process(monkeypatch)
    terms = (
        "license: other\nlicense_link: https://huggingface.co/org/secret-run/blob/main/LICENSE\nbase_model: org/open"
    )
    folder_with(source, {"README.md": f"---\n{terms}\n---\n", "LICENSE": "Terms."})
    _, front, body = release()
    assert (front["base_model"], front["base_model_relation"]) == ("org/open", "finetune")
    assert "GGUF files of the publisher's own copy" in body and "secret-run, which you cannot get" in body

    hub.add("org/secret-run", source)
    _, front, body = release('replaces = "secret-run"', "org/secret-run")
    assert (front["base_model"], front["base_model_relation"]) == ("org/secret-run", "quantized")
    assert "huggingface.co/org/secret-run/tree/" in body and "reproduce them" in body

    hub.private.add("org/secret-run")
    monkeypatch.setenv("HF_TOKEN", "hf_stand_in_write")
    _, front, body = release("private = false", "org/secret-run")
    assert "secret" not in json.dumps(front) + body
    assert (front["base_model"], front["license_link"]) == ("org/open", "LICENSE")


def test_a_merge_has_the_terms_of_both_sides(tmp_path):
    adapter = folder_with(tmp_path / "adapter", {"LICENSE": "A", "NOTICE.txt": "Same", "license.md": "C"})
    card = "---\nlicense_link: LICENSE\n---\n"
    base = folder_with(tmp_path / "base", {"README.md": card, "LICENSE": "B", "NOTICE.txt": "Same", "LICENSE.md": "D"})
    found = licence_files([adapter, base], "LICENSE")
    assert found.linked == "LICENSE"
    assert found.contents == {
        "LICENSE": b"B",
        "LICENSE-2": b"A",
        "NOTICE.txt": b"Same",
        "license.md": b"C",
        "LICENSE-2.md": b"D",
    }


def test_a_gguf_file_brings_only_the_licence_that_it_names(tmp_path):
    folder_with(tmp_path, {"LICENSE": "Terms.", "NOTICE": "Another project's.", "notes.txt": "The publisher's."})
    assert licence_beside(tmp_path / "m.gguf", "LICENSE").contents == {"LICENSE": b"Terms."}
    assert not any(licence_beside(tmp_path / "m.gguf", link).contents for link in ("", "notes.txt"))


def test_which_files_are_licences(tmp_path):
    licences = ["LICENSE-MODEL", "MODEL_LICENSE.pdf", "Notice", "LICENSE.APACHE2", "Acme License Agreement.txt"]
    others = [
        "LICENSE.py",
        "LICENSES.json",
        "license_plates.txt",
        "notices.csv",
        "terms.txt",
        "config.json",
        "README.md",
    ]
    folder = folder_with(tmp_path / "model", {name: name for name in (*licences, *others)})
    (tmp_path / "outside").write_text("Not the model's.")
    for link in ("", "config.json", "../outside", str(tmp_path / "outside")):
        found = licence_files([folder], link)
        assert set(found.contents) == {name.replace(" ", "_") for name in licences} and not found.linked
    assert licence_files([folder], "README.md").linked == "README-2.md"
    (folder.path / "NOTICE").symlink_to(tmp_path / "outside")
    with pytest.raises(Error, match="outside the model"):
        licence_files([folder], "")
