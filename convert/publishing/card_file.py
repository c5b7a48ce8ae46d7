"""README.md: our part of the card, between two marks, and the publisher's own text around it."""

import contextlib
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from gguf_tools.common.errors import Error
from gguf_tools.common.extras import lacking
from gguf_tools.common.steps import log_step
from gguf_tools.storage.documents import read_text
from gguf_tools.storage.inputs import InputFile
from gguf_tools.storage.outputs import write_text

from ..drafts.front_matter import _FRONT_MATTER as FRONT_MATTER
from .card import SECTIONS, Card
from .manifest import Manifest
from .repository import Repository

_NAME = "README.md"
_BEGIN = "<!-- gguf-publish writes all from here to its closing mark. Put your own text above or below. -->"
_END = "<!-- The end of what gguf-publish writes. -->"
_PLACE = re.compile(r"\{\{\s*(\w+)\s*\}\}")
# The cards of hf2gguf 0.1.0 have no marks. They have this sentence, and these headings.
_UNMARKED = "`manifest.json` has the source revision, the options and each file's SHA-256."
_UNMARKED_HEADINGS = ("## Side files\n", "## Runtime\n", "## Run it\n")


@dataclass(frozen=True)
class _OwnText:
    before: str = ""
    after: str = ""
    fields: dict[str, Any] = field(default_factory=dict)  # all of the front matter

    @property
    def digest(self) -> str | None:
        text = self.before + self.after
        return hashlib.sha256(f"{self.before}\0{self.after}".encode()).hexdigest() if text else None


def _split(path: Path) -> tuple[dict[str, Any], str]:
    """The front matter of a Markdown file, and the rest."""
    text = read_text(InputFile.at(path))
    if not (match := FRONT_MATTER.match(text)):
        return {}, text
    with contextlib.suppress(yaml.YAMLError, ValueError):
        if isinstance(fields := yaml.safe_load(match[1] or "") or {}, dict):
            return fields, text[match.end() :]
    raise Error(f"The front matter of {path} is not a mapping in valid YAML. Correct it.")


def _own_text(path: Path) -> _OwnText:
    fields, body = _split(path)
    if _BEGIN in body and _END in body:
        return _OwnText(body.partition(_BEGIN)[0].strip("\n"), body.rpartition(_END)[2].strip("\n"), fields)
    if _UNMARKED in body:
        sections = re.split(r"^(?=## )", body, flags=re.MULTILINE)[1:]
        return _OwnText("", "".join(it for it in sections if not it.startswith(_UNMARKED_HEADINGS)).strip("\n"), fields)
    return _OwnText(body.strip("\n"), "", fields)


class CardFile:
    """The card of one release. Making one raises `Error` if the template cannot be read."""

    def __init__(self, folder: Path, template: Path | None, warnings: list[str]) -> None:
        self.path = folder / _NAME
        self.uploaded_digest: str | None = None  # of the publisher's text, when this folder's card last went up
        self._own = _OwnText()
        self._template_fields, self._template = _split(template) if template else ({}, _default_template())
        for name in set(_PLACE.findall(self._template)) - set(SECTIONS):
            if near := get_close_matches(name, SECTIONS, 1, 0.75):
                warnings.append(f"The card has no section '{name}', so that stays text. Is it '{near[0]}'?")

    @property
    def own_digest(self) -> str | None:
        """What stands for the publisher's text; None if there is none."""
        return self._own.digest

    def read(self, repository: Repository | None) -> None:
        """Find the publisher's text: on the Hub, unless it was changed here. Raises `Error` if both changed."""
        here = _own_text(self.path) if self.path.is_file() else None
        on_hub = repository and repository.small_file(_NAME)
        there = _own_text(on_hub) if on_hub else None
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
        chosen = (here if is_changed_here else there or here) or _OwnText()
        fields = (here.fields if here else {}) | (there.fields if there else {}) | chosen.fields
        self._own = _OwnText(chosen.before, chosen.after, fields)

    def withdraw(self) -> None:
        """Take our part out of the file, which then claims nothing of the files beside it."""
        if self.path.is_file():
            self._write(own := _own_text(self.path), own.fields, "")

    def write(self, manifest: Manifest, repo: str | None, context_length: int, memories: Sequence[int]) -> list[str]:
        """Write the card, with its plot and its Modelfile if it has them. Gives the names of those."""
        card = Card(manifest, repo, context_length, memories, can_plot=not lacking("matplotlib"))
        folder, sections = self.path.parent, card.sections()
        body = _PLACE.sub(lambda place: sections.get(place[1], place[0]), self._template)
        self._write(self._own, self._fields(card.fields()), body.strip("\n"))
        if card.points:
            log_step("Drawing %s", card.plot_name)
            from ..plot import draw  # matplotlib is slow to import

            draw(card.points, folder / card.plot_name)
        if card.modelfile:
            write_text(folder / card.modelfile_name, card.modelfile)
        wanted = {card.plot_name: bool(card.points), card.modelfile_name: bool(card.modelfile)}
        for name in (name for name, is_wanted in wanted.items() if not is_wanted):
            (folder / name).unlink(missing_ok=True)
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def _fields(self, ours: dict[str, Any]) -> dict[str, Any]:
        """The template's win over ours, and ours over those that the card had. The tags of all stay."""
        earlier = {key: it for key, it in self._own.fields.items() if not ("license" in ours and "license" in str(key))}
        lists = [fields.get("tags") for fields in (ours, self._template_fields, earlier)]
        tags = [str(tag) for each in lists if each for tag in (each if isinstance(each, list) else [each])]
        added = {key: value for key, value in earlier.items() if key not in ours}
        return ours | added | self._template_fields | {"tags": list(dict.fromkeys(tags))}

    def _write(self, own: _OwnText, fields: dict[str, Any], body: str) -> None:
        front = f"---\n{yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)}---"
        write_text(self.path, "\n\n".join(filter(None, [front, own.before, _BEGIN, body, _END, own.after])) + "\n")


def _default_template() -> str:
    return "".join(f"{{{{ {name} }}}}" for name in SECTIONS)
