"""README.md: our part of the card, between two marks, and the publisher's own text around it."""

import re
from difflib import get_close_matches
from pathlib import Path

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error
from gguf_tools.storage.outputs import write_text

from .card import Card
from .card_sections import ALWAYS_SHOWN, SECTIONS, sections_of
from .hub_metadata import refusals
from .own_text import BEGIN, END, OwnText, own_text, read_card_file, record_of, records_in
from .repository import Repository
from .typed_fields import Field, as_fields, tags_in, with_tags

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
        self._template_path, self._own_place = template, str(self.path)
        self._template_fields: dict[str, Field] = {}
        self._template = "".join(f"{{{{ {name} }}}}" for name in SECTIONS)
        if template:
            _, fields, self._template = read_card_file(template)
            # Its comments are for whoever reads the template. In the card they would pass for the publisher's.
            self._template_fields = {key: each for key, each in fields.items() if each.value is not None}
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
        is_from_hub = repository and there and not is_changed_here
        self._own_place = f"{_NAME} in {repository.id}" if repository and is_from_hub else str(self.path)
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

    def front_matter(self, card: Card) -> str:
        """As `write` will give it. Raises `Error` if the Hub is known to refuse it."""
        return f"---\n{self._front_matter(card)[0]}---\n"

    def write(self, card: Card) -> None:
        """Write it. Raises `Error` as `front_matter` does."""
        sections, (front, ours, our_tags) = sections_of(card), self._front_matter(card)
        body = _PLACE.sub(lambda place: sections.get(place[1], place[0]), self._template).strip("\n")
        self._write(front, self._own, record_of(body, ours, our_tags), body)
        self._own = _own_text_in(self.path)  # as the next run will find it

    def _front_matter(self, card: Card) -> tuple[str, dict[str, Field], list[str]]:
        """Its text, and our keys and tags in it. The template's keys win over the publisher's, and those over ours."""
        own, ours = self._own, as_fields(card.fields())
        tags = list(dict.fromkeys([*tags_in(ours), *tags_in(self._template_fields)]))
        template = {key: each for key, each in self._template_fields.items() if key != "tags"}
        del ours["tags"]
        theirs = _less(own.fields, template if own.is_certain else ours | template)
        ours = _less(ours, theirs | template) | template
        added = [tag for tag in tags if tag not in own.tags]
        theirs |= {"tags": with_tags(theirs["tags"], first=added)} if "tags" in theirs else {}
        fields = ours | ({} if "tags" in theirs else as_fields({"tags": added})) | theirs
        for key, why in refusals({key: each.value for key, each in fields.items()}):
            place = (
                self._template_path if key in template else self._own_place if key in theirs else "the source's card"
            )
            raise Error(f"The Hub would refuse the card: {why}. Correct that in the front matter of {place}.")
        return "".join(each.text for each in fields.values()), ours, added if own.is_certain else tags

    def _write(self, front: str, own: OwnText, record: str, body: str) -> None:
        parts = [f"---\n{front}---", own.before, f"{BEGIN}\n{record}".strip(), body, END, own.after]
        write_text(self.path, "\n\n".join(filter(None, parts)) + "\n")


def _less(fields: dict[str, Field], stronger: dict[str, Field]) -> dict[str, Field]:
    """Those that the `stronger` do not overrule. A licence's name and link go with it, and a relation with its base."""
    heads = tuple(key for key in ("license", "base_model") if key in stronger and key in fields)
    changed = tuple(key for key in heads if fields[key].value != stronger[key].value)
    return {key: it for key, it in fields.items() if key not in stronger and not key.startswith(changed)}
