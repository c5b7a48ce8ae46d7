"""What the Hub allows: of a card, and of a token. And a publisher's own small files, which stay."""

import shutil

import pytest
from huggingface_hub import HfApi

from hf2gguf import publish
from hf2gguf.checkpoint.hub import retries
from tests.support import hub as stand_in
from tests.support.commands import ROOT
from tests.support.hub import READ_TOKEN, TOKEN
from tests.support.releases import recipe_in

pytestmark = pytest.mark.quick

REPO = "user/T-GGUF"
OWN = {"template": b"{{ .Prompt }} of mine", "params": b'{"temperature": 0}', "LICENSE": b"My terms."}


@pytest.fixture
def release(hub, mixed, tmp_path, monkeypatch):
    hub.serve_this_process(monkeypatch)
    monkeypatch.setenv(retries.PATIENCE_VARIABLE, "0")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    (mixed / "LICENSE").write_text("The source's terms.")
    (mixed / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5}')

    def go(keys="", source="mixed", token=TOKEN, **options):
        monkeypatch.setenv("HF_TOKEN", token)
        recipe = recipe_in(tmp_path, f'verify = "none"\ntypes = ["auto"]\n{keys}', source)
        return publish(recipe, tmp_path / "dist", threads=1, **options).models[0]

    return go


@pytest.fixture
def dist(tmp_path):
    return tmp_path / "dist/T-GGUF"


def subjects(model, code):
    assert model.outcome == "done", model.error
    return {it.subject for it in model.diagnostics if it.code == code}


@pytest.mark.parametrize("front", ["license: Apache 2", "base_model: /home/me/x", "language: [English]", "a: ["])
def test_the_client_reads_the_stand_ins_refusal_as_the_hubs(front, hub, release):
    hub.repos[REPO] = {}
    with pytest.raises(ValueError, match=r"Invalid metadata in README.md.\n- \S"):
        card = f"---\n{front}\n---\n".encode()
        HfApi(token=TOKEN).upload_file(path_or_fileobj=card, path_in_repo="README.md", repo_id=REPO)


def test_the_hub_sees_the_card_before_any_work_and_again_before_any_weight(hub, release, mixed, dist, monkeypatch):
    """With a rule that only the Hub knows."""
    (mixed / "README.md").write_text("---\nlicense: mit\n---\n")
    with monkeypatch.context() as patch:
        patch.setitem(stand_in._CARD_RULES, "license", ("other", "is withdrawn"))
        for dry_run in (True, False):
            assert '"license" with value "mit" is withdrawn' in release(dry_run=dry_run).error
    assert not hub.repos and not dist.exists()

    hub.before["repos/create"] = lambda: monkeypatch.setitem(stand_in._CARD_RULES, "license", ("other", "is withdrawn"))
    assert "is withdrawn" in release().error and not hub.large_files
    assert hub.cards[-1] == (dist / "README.md").read_text()


def test_runtimes_that_go_unused_are_warned_of(release, tmp_path):
    (program := tmp_path / "llama-server").touch(0o755)
    model = release(dry_run=True, runtimes=[program.parent])
    assert "--runtimes" in subjects(model, "no-effect") and any('Set verify = "full"' in it for it in model.warnings)


def test_a_gated_source_is_read_with_a_read_token(hub, release, mixed):
    hub.add("org/gated", mixed)
    hub.gated.add("org/gated")
    assert "gated" in release(source="org/gated", token="", upload=False).error
    assert release(source="org/gated", token=READ_TOKEN, dry_run=True).private
    assert release(source="org/gated", token=READ_TOKEN, upload=False).outcome == "done"
    assert not hub.count("write|create|preupload")


@pytest.mark.parametrize("is_private", [False, True])
def test_a_dry_run_tells_what_is_current_as_far_as_it_may_read(is_private, hub, release, dist):
    named = f'repo = "{REPO}"\n'
    release(f"private = {str(is_private).lower()}")
    shutil.rmtree(dist)
    hub.requests.clear()
    for keys, token, may_read in [("", READ_TOKEN, True), (named, "", not is_private), ("", "", False)]:
        model = release(keys, token=token, dry_run=True)
        assert bool(subjects(model, "repository-not-read")) != may_read
        assert model.builds[0].found == ("published" if may_read else "missing")
    assert not hub.count("write|create|preupload") and not dist.exists()
    assert "needs a token" in release(token="").error and "may only read" in release(token=READ_TOKEN).error


def test_our_small_files_are_replaced_and_removed_until_somebody_changes_one(hub, release, mixed, dist):
    release()
    assert OWN.keys() <= hub.repos[REPO].keys()
    (mixed / "LICENSE").rename(mixed / "NOTICE")
    (mixed / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.25}')
    hub.repos[REPO]["template"] = OWN["template"]
    model = release()
    assert model.builds[0].edited  # a licence file decides no weight
    assert model.removed_from_repo == ["LICENSE"] and "LICENSE" in model.removed_from_folder
    assert hub.repos[REPO]["template"] == OWN["template"] and b'"template"' not in hub.repos[REPO]["manifest.json"]
    assert b"0.25" in hub.repos[REPO]["params"] and "NOTICE" in hub.repos[REPO] and release().commit is None


@pytest.mark.parametrize("upload", [False, True])
def test_ones_own_files_in_the_folder_stay_and_are_not_uploaded(upload, hub, release, mixed, dist):
    dist.mkdir(parents=True)
    for name, content in OWN.items():
        (dist / name).write_bytes(content)
    assert subjects(release(upload=upload), "own-file-kept") == OWN.keys()
    assert not upload or all(hub.repos[REPO][name] != content for name, content in OWN.items())
    (mixed / "LICENSE").unlink()
    assert not release(upload=upload).removed_from_folder
    assert {name: (dist / name).read_bytes() for name in OWN} == OWN


def test_ones_own_copy_of_the_licence_never_becomes_ours(hub, release, mixed):
    hub.repos[REPO] = {"LICENSE": (mixed / "LICENSE").read_bytes()}
    assert not subjects(release(), "own-file-kept")
    (mixed / "LICENSE").unlink()
    assert release().commit and hub.repos[REPO]["LICENSE"] == b"The source's terms."


def test_a_release_of_14ffffa_to_which_people_added_their_own_goes_on(hub, release, tmp_path):
    home = shutil.copytree(ROOT / "tests/data/release-14ffffa", tmp_path / "old")
    (home / "checkpoint/LICENSE").write_text("The source's terms.")
    folder, repo = home / "dist/Tiny-GGUF", "user/Tiny-GGUF"
    for name, content in OWN.items():
        (folder / name).write_bytes(content)
    hub.add(repo, folder)
    keys = 'source = "checkpoint"\nname = "Tiny"\nverify = "none"\ntypes = ["q8_0"]\n'
    keys += 'chat_template = "{{ messages[0].content }}"'
    (home / "recipe.toml").write_text(f"schema_version = 2\n[[model]]\n{keys}")
    for _ in range(2):
        (model,) = publish(home / "recipe.toml", home / "dist", threads=1).models
        assert {"LICENSE", "template"} <= subjects(model, "own-file-kept")
        assert all(hub.repos[repo][name] == (folder / name).read_bytes() == OWN[name] for name in OWN)
    assert hub.commits == [repo] and "Tiny-Q4_0_L.gguf" not in hub.repos[repo]
