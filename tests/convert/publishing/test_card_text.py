"""The publisher's text in a card outlasts every rerun, whatever has become of the marks."""

import shutil

import pytest

from hf2gguf import publish
from hf2gguf.opening.front_matter import parse_front_matter, split_card
from hf2gguf.publishing.own_text import BEGIN, END, records_in
from tests.support.commands import CHECKPOINTS

pytestmark = pytest.mark.quick

MINE = "My own notes."
DAMAGES = {
    "no closing mark": lambda card: card.replace(END, MINE),
    "no opening mark": lambda card: card.replace(BEGIN, MINE),
    "no marks": lambda card: card.replace(BEGIN, "").replace(END, MINE),
    "reordered": lambda card: card.replace(BEGIN, "@").replace(END, f"{BEGIN}\n{MINE}").replace("@", END),
    "two closing marks": lambda card: f"{card}\n{MINE}\n\n{END}\n",
    "two opening marks": lambda card: card.replace(BEGIN, f"{BEGIN}\n\n{MINE}\n\n{BEGIN}"),
    "doubled": lambda card: f"{card}\n{MINE}\n\n{card[card.index(BEGIN) :]}",
    "between the marks": lambda card: card.replace("## Run it", f"{MINE}\n\n## Run it"),
}


@pytest.fixture
def card(tmp_path):
    (path := tmp_path / "M-GGUF/README.md").parent.mkdir()
    return path


@pytest.fixture
def release(tmp_path, card):
    shutil.copytree(CHECKPOINTS / "modelopt-llama-mixed", tmp_path / "model")
    for template in (tmp_path / "model").glob("chat_template*"):
        template.unlink()  # rendering it would take most of the time

    def go(label="A", outcome="done"):
        types = f'types = [{{ type = "auto", label = "{label}" }}]'
        recipe = f'schema_version = 2\n[[model]]\nsource = "model"\nname = "M"\nverify = "none"\n{types}'
        (tmp_path / "recipe.toml").write_text(recipe)
        (model,) = publish(tmp_path / "recipe.toml", tmp_path, upload=False, threads=1).models
        assert model.outcome == outcome, model.error
        return model.error or card.read_text()

    return go


@pytest.mark.parametrize("damage", DAMAGES)
def test_own_text_stays_and_ours_is_replaced(damage, release, card):
    card.write_text(DAMAGES[damage](release()))
    first = release("B")
    assert first.count(MINE) == first.count(BEGIN) == first.count(END) == first.count("## Files") == 1
    assert "M-A.gguf" not in first and release("B") == first


@pytest.mark.parametrize("damage", [name for name in DAMAGES if name != "between the marks"])
def test_likewise_in_a_card_that_lists_no_digests(damage, release, card):
    text = release()
    card.write_text(DAMAGES[damage](text.replace(f"\n{records_in(text)[0]}", "")))
    first = release("B")
    assert first.count(MINE) == first.count(BEGIN) == 1 and release("B") == first


def test_own_front_matter_stays_as_typed_and_ours_follows_the_source(release, card, tmp_path):
    (tmp_path / "model/README.md").write_text("---\nlicense: mit\nlanguage: [en]\n---\n")
    typed = "# Checked in May\nlanguage: [no]\nversion: 1.10\n"
    card.write_text(f"---\n{typed}tags: mine\n---\n# By hand\n")
    assert typed in release() and "license: mit" in card.read_text()
    (tmp_path / "model/README.md").unlink()
    front, body = split_card(release())
    assert parse_front_matter(front) == {"language": ["no"], "version": "1.10", "tags": ["gguf", "mine"]}
    assert typed in front and body.startswith(f"\n# By hand\n\n{BEGIN}")


def test_front_matter_over_a_limit_is_refused_and_kept(release, card):
    lines = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))
    card.write_text(text := f"---\na0: &a0 x\n{lines}tags: *a25\n---\n")
    assert "limit" in release(outcome="failed") and card.read_text() == text


@pytest.mark.parametrize(
    ("typed", "written"),
    [
        ("z: 1.10  # why\n\n# twice\nlanguage:\n# in it\n  - no\n# twice\na: {b: 010}\n", None),
        ("a: &x [1.10, no]\nb: *x\nc: |\n  # text\n\n  more\n", None),
        (
            "tags:  # mine\n  - no  # Norway\n  - 1.10\nz: 1\n",
            "tags:  # mine\n  - gguf\n  - no  # Norway\n  - 1.10\nz: 1\n",
        ),
        ("z: 1\ntags: [no, 'a b'] # mine\n", "z: 1\ntags: [gguf, no, 'a b'] # mine\n"),
        ("{version: 1.10, language: [no]}\n", "version: 1.10\nlanguage: [no]\n"),
    ],
)
def test_comments_order_and_spelling_stay(typed, written, release, card):
    card.write_text(f"---\n{typed}---\n")
    first = release()
    assert split_card(first)[0].removeprefix("tags:\n- gguf\n") == (written or typed) and release() == first


def test_a_comment_on_our_key_outlasts_the_key(release, card, tmp_path):
    (tmp_path / "model/README.md").write_text("---\nlicense: mit\n---\n")
    card.write_text(release().replace("license: mit", "license: mit  # Ask Legal"))
    (tmp_path / "model/README.md").unlink()
    assert split_card(release())[0] == "tags:\n- gguf\n# Ask Legal\n"


def test_a_repeated_key_is_refused(release, card):
    card.write_text("---\nlicense: mit\nlicense: isc\n---\n")
    assert "license twice" in release(outcome="failed")
