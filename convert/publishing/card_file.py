"""README.md: our part of the card, between two marks, and the publisher's own text around it."""

import re
from difflib import get_close_matches
from pathlib import Path

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error
from gguf_tools.storage.outputs import write_text

from .card import ALWAYS_SHOWN, SECTIONS, Card
from .own_text import BEGIN, END, Field, OwnText, as_fields, own_text, read_card_file, record_of, records_in, tags_in
from .repository import Repository

_NAME = "README.md"
_PLACE = re.compile(r"\{\{\s*(\w+)\s*\}\}")


def _own_text_in(path: Path) -> OwnText:
    return own_text(*read_card_file(path)[1:])


class CardFile:
    """The card of one release. Making one raises `Error` if the template cannot be read."""

    def __init__(self, folder: Path, template: Path | None, warnings: list[Diagnostic]) -> None:
        self.path = folder / _NAME
        self.uploaded_digest: str | None = None  # of the publisher's text, when this folder's card last went up
        self._own, self._warnings = OwnText(), warnings
        self._template_fields: dict[str, Field] = {}
        self._template = "".join(f"{{{{ {name} }}}}" for name in SECTIONS)
        if template:
            _, self._template_fields, self._template = read_card_file(template)
        named = set(_PLACE.findall(self._template))
        for name in sorted(named - set(SECTIONS)):
            if near := get_close_matches(name, SECTIONS, 1, 0.75):
                text = f"The card has no section '{name}', so that stays text. Is it '{near[0]}'?"
                warnings.append(note("unknown-card-section", name, text))
        if ALWAYS_SHOWN not in named:
            self._template = f"{self._template.rstrip()}\n\n{{{{ {ALWAYS_SHOWN} }}}}"

    @property
    def own_digest(self) -> str | None:
        """What stands for the publisher's text; None if there is none."""
        return self._own.digest

    def read(self, repository: Repository | None) -> None:
        """Find the publisher's text: on the Hub, unless it was changed here. Raises `Error` if both changed."""
        here = _own_text_in(self.path) if self.path.is_file() else None
        on_hub = repository and repository.small_file(_NAME)
        there = _own_text_in(on_hub) if on_hub else None
        is_changed_here = here is not None and here.digest != self.uploaded_digest
        if (
            repository
            and here
            and there
            and is_changed_here
            and there.digest not in (self.uploaded_digest, here.digest)
        ):
            raise Error(
                f"Your text in the card was changed both in {self.path} and in {repository.id}. "
                "Make the two the same, or delete the one here."
            )
        self._own = (here if is_changed_here else there or here) or OwnText()
        if here and not here.is_certain:  # a change to its keys does not show in its digest
            self._own = self._own.with_keys_of(here)
        if self._own.may_have_ours:
            text = (
                "A mark in the card is missing or out of place, so all its text is kept below the new part. "
                "Delete there what gguf-publish wrote before."
            )
            self._warnings.append(note("card-marks", _NAME, text))

    def withdraw(self) -> None:
        """Take our part out of the file, which then claims nothing of the files beside it."""
        if not self.path.is_file():
            return
        front, fields, body = read_card_file(self.path)
        own, records = own_text(fields, body), records_in(body)
        if records or not own.is_certain:  # else it is all the publisher's
            self._write(front, own, "".join(records[:1]), "")

    def write(self, card: Card) -> None:
        """Write it. In the front matter the template's keys win over the publisher's, and those over ours."""
        sections, own, template = card.sections(), self._own, self._template_fields
        body = _PLACE.sub(lambda place: sections.get(place[1], place[0]), self._template).strip("\n")
        ours = as_fields(card.fields())
        theirs = _less(own.fields, template if own.is_certain else ours | template)
        ours = _less(ours, theirs) | template
        our_tags = [
            tag for tag in (*card.fields()["tags"], *tags_in(template)) if tag not in own.tags or not own.is_certain
        ]
        ours.pop("tags")
        fields = ours | theirs | as_fields({"tags": list(dict.fromkeys([*our_tags, *own.tags]))})
        self._write("".join(each.text for each in fields.values()), own, record_of(body, ours, our_tags), body)
        self._own = _own_text_in(self.path)  # as the next run will find it

    def _write(self, front: str, own: OwnText, record: str, body: str) -> None:
        parts = [f"---\n{front}---", own.before, f"{BEGIN}\n{record}".strip(), body, END, own.after]
        write_text(self.path, "\n\n".join(filter(None, parts)) + "\n")


def _less(fields: dict[str, Field], stronger: dict[str, Field]) -> dict[str, Field]:
    """Those that the `stronger` do not overrule. A licence's name and link go with the licence."""
    has_licence = "license" in stronger
    return {
        key: it for key, it in fields.items() if not (key in stronger or (has_licence and key.startswith("license")))
    }
