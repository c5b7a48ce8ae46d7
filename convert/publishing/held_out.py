"""Keep a release's verification off its calibration text, on which its files would look better than they are."""

from dataclasses import replace
from pathlib import Path

from gguf_tools.common.diagnostics import note
from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import read_text
from gguf_tools.storage.inputs import InputFile

from ..text.chunks import BUILT_IN_TEXT
from .recipe import ModelRecipe

_MOST_SHARED = 0.5  # of the characters; unrelated texts also have some lines in common


def with_held_out_text(recipe: ModelRecipe) -> ModelRecipe:
    """With gguf-verify's own text, if `verify_text` is mostly calibration text. Raises `Error` if that is too."""
    entry, texts = recipe.entry, list[Path]()
    for table in (entry, *entry.types):
        recipe.with_paths({"calibrate": table.calibrate}, texts.append)
    if entry.verify != "full" or not texts:
        return recipe
    seen = {line for text in set(texts) for line in _lines(text)}

    def is_seen(text: Path) -> bool:
        lines = _lines(text)
        return sum(len(line) for line in lines if line in seen) > _MOST_SHARED * sum(map(len, lines))

    name = entry.verify_text
    if name and not is_seen(recipe.home / name):
        return recipe
    if is_seen(BUILT_IN_TEXT):
        raise Error(
            'The files would be verified on their calibration text. Set calibrate = "builtin", or give another text '
            "as verify_text."
        )
    if not name:
        return recipe
    text = f"{name} repeats the calibration text, so gguf-verify runs its own. Give another verify_text, or none."
    warnings = [*recipe.warnings, note("calibration-text", name, text)]
    return replace(recipe, entry=entry.model_copy(update={"verify_text": None}), warnings=warnings)


def _lines(text: Path) -> list[str]:
    return [line.strip() for line in read_text(InputFile.at(text)).splitlines()]
