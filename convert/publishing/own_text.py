"""Tell the publisher's part of a card from ours.

Two marks show people where ours is. But marks get deleted and copied, and people write between them. So a comment
after the first lists a short digest of each paragraph, key and tag that we wrote, and all else is the publisher's.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gguf_tools.common import limits
from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import read_text
from gguf_tools.storage.inputs import InputFile

from ..opening.front_matter import BrokenYaml, split_card
from .typed_fields import Field, comments_in, fields_in, tags_in, with_tags

BEGIN = "<!-- gguf-publish writes all from here to its closing mark. Put your own text above or below. -->"
END = "<!-- The end of what gguf-publish writes. -->"
_RECORD = re.compile(r"<!-- By these digests gguf-publish knows its own text: ([0-9a-f ]*) -->")
_MARK = re.compile(f"{re.escape(BEGIN)}|{re.escape(END)}|{_RECORD.pattern}")
# The cards of hf2gguf 0.1.0 have no marks. They have this sentence, and only paragraphs of these forms.
_UNMARKED = "`manifest.json` has the source revision, the options and each file's SHA-256."
_UNMARKED_PARAGRAPH = re.compile(
    r"# \S+ GGUF|GGUF files of .*\. The source(?:'s licence applies: .*| states no licence)\."
    r"|\| File \| Size \|.*(\n\|.*)+|Divergence is from the source model, .* each file's SHA-256\."
    r"|## (Side files|Runtime|Run it)|Any llama\.cpp that has this architecture\.|These files need a recent llama\.cpp:"
    r"|(- \w+: .*(b9222|older builds).*(\n|$))+|```sh\n((llama-cli|ollama run) .*\n)+```"
)


@dataclass(frozen=True)
class OwnText:
    """The publisher's part of a card."""

    before: str = ""
    after: str = ""
    fields: dict[str, Field] = field(default_factory=dict)
    is_certain: bool = True  # if not, an earlier version wrote the card, and some of the fields may be ours
    may_have_ours: bool = False  # some of the text may be ours too, since a mark is out of place as well

    @property
    def tags(self) -> list[str]:
        """Those that are not ours."""
        return tags_in(self.fields)

    @property
    def digest(self) -> str | None:
        """None if there is nothing."""
        parts = [self.before, self.after]
        if self.is_certain:
            parts += [each.text for each in self.fields.values()]
        return hashlib.sha256("\0".join(parts).encode()).hexdigest() if any(parts) else None

    def with_keys_of(self, other: "OwnText") -> "OwnText":
        """With the fields and tags that only the other has."""
        fields = other.fields | self.fields
        if "tags" in self.fields:
            fields["tags"] = with_tags(fields["tags"], first=[tag for tag in other.tags if tag not in self.tags])
        return replace(self, fields=fields, is_certain=self.is_certain and other.is_certain)


def read_card_file(path: Path) -> tuple[str, dict[str, Field], str]:
    """The front matter of a Markdown file, as text and by key, and the rest. Raises `Error` if the first is broken."""
    front, body = split_card(read_text(InputFile.at(path, limits.MAX_SETTINGS_BYTES)))
    try:
        return front, fields_in(front), body
    except BrokenYaml as error:
        raise Error(
            f"The front matter of {path} is not a mapping in valid YAML: {error!s:.200}. Correct it."
        ) from error


def record_of(body: str, fields: dict[str, Field], tags: Iterable[str]) -> str:
    """The comment by which `own_text` knows these again."""
    pieces = [*filter(str.strip, body.split("\n\n")), *map(_spelt, fields.items()), *(f"tag {tag}" for tag in tags)]
    return f"<!-- By these digests gguf-publish knows its own text: {' '.join(map(_digest, pieces))} -->"


def records_in(body: str) -> list[str]:
    """Those comments."""
    return [match[0] for match in _RECORD.finditer(body)]


def _spelt(item: tuple[str, Field]) -> str:
    return repr((item[0], item[1].value))  # the Hub's editor may write the same value in another way


def _digest(text: str) -> str:
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:8]


def own_text(fields: dict[str, Field], body: str) -> OwnText:
    """All of a card that we cannot show to be ours."""
    marks = [match[0] for match in _MARK.finditer(body) if match[1] is None]
    ours = Counter(digest for listed in _RECORD.findall(body) for digest in listed.split())
    own = OwnText(fields=_own_fields(fields, ours))
    if first := _RECORD.search(body):
        before, after = body[: first.start()], body[first.end() :]
        inside, _, below = after.partition(END) if marks == [BEGIN, END] else (after, "", "")
        return replace(own, before=_unmarked(before), after=_unmarked(_less(_unmarked(inside), ours), below))
    if marks == [BEGIN, END]:
        before, after = body.partition(BEGIN)[0], body.partition(END)[2]
        return replace(own, before=before.strip("\n"), after=after.strip("\n"), is_certain=False)
    if marks:
        return replace(own, after=_unmarked(body), is_certain=False, may_have_ours=True)
    if _UNMARKED in body:
        added = [each for each in body.strip("\n").split("\n\n") if not _UNMARKED_PARAGRAPH.fullmatch(each)]
        return replace(own, after=_unmarked(*added), is_certain=False)
    return replace(own, before=body.strip("\n"))


def _own_fields(fields: dict[str, Field], ours: Counter[str]) -> dict[str, Field]:
    """Of a key that is ours, the publisher's comments stay."""
    own = {}
    for key, each in fields.items():
        if key == "tags":
            kept = with_tags(each, without=[tag for tag in tags_in(fields) if _digest(f"tag {tag}") in ours])
            is_own = bool(kept.value)
        else:
            kept, is_own = each, _digest(_spelt((key, each))) not in ours
        if is_own:
            own[key] = kept
        elif comments := comments_in(kept):
            own[f"#in {key}"] = Field(None, comments)
    return own


def _less(text: str, ours: Counter[str]) -> str:
    """Without the paragraphs that have these digests, each as often as it is counted."""
    left, kept = ours.copy(), []
    for paragraph in text.split("\n\n"):
        if left[digest := _digest(paragraph)] > 0:
            left[digest] -= 1
        else:
            kept.append(paragraph)
    return "\n\n".join(kept)


def _unmarked(*texts: str) -> str:
    """The texts as paragraphs, with a break in the place of each mark."""
    pieces = [piece.strip("\n") for text in texts for piece in _MARK.sub("\0", text).split("\0")]
    return "\n\n".join(filter(str.strip, pieces))
