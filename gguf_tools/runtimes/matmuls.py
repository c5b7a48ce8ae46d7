"""Which tensors are matmul weights. Profiles are allow-lists, because runtimes read other tensors as raw floats."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, Field

from ..common.errors import Error
from ..container.values import Metadata
from ..storage.documents import Document, read_object, validated
from ..storage.inputs import InputFile

_FOLDER = Path(__file__).parent / "profiles"
_ON_REQUEST = {"llama.cpp-vision"}


class Profile(Document):
    """The tensors that one runtime passes only to matrix multiplication, so that they may be of any type."""

    model_config = ConfigDict(extra="forbid")

    schema_version: Literal[1] = 1
    description: str = ""
    include: list[re.Pattern[str]] = Field(description="Regular expressions, each for a whole tensor name.")
    exclude: list[re.Pattern[str]] = Field([], description="Likewise; these win.")
    max_dimensions: int = Field(3, ge=2, description="Stacked experts have three.")
    min_size: int = Field(1, ge=1, description="The least number of rows, and of columns.")
    needs_key: str | None = Field(None, description="Unless it is asked for, it applies only to files with this key.")

    def takes(self, name: str, shape: tuple[int, ...]) -> bool:
        fits = 2 <= len(shape) <= self.max_dimensions and min(shape[-2:]) >= self.min_size
        return (
            fits
            and any(it.fullmatch(name) for it in self.include)
            and not any(it.fullmatch(name) for it in self.exclude)
        )


@cache
def built_in() -> dict[str, Profile]:
    return {path.stem: _read(path) for path in sorted(_FOLDER.glob("*.json"))}


def profiles_for(metadata: Metadata, asked: Sequence[str | os.PathLike[str]]) -> list[Profile]:
    """The profiles that are asked for, by name or by file; with none, the built-in ones that suit the file."""
    known = built_in()
    for name in map(str, asked):
        if name not in known and not Path(name).exists():
            raise Error(f"There is no profile '{name}'. Give a JSON file, or one of {', '.join(known)}.")
    usual = [it for name, it in known.items() if name not in _ON_REQUEST and it.needs_key in (None, *metadata)]
    return [known.get(str(name)) or _read(Path(name)) for name in asked] or usual


def _read(path: Path) -> Profile:
    return validated(Profile, read_object(InputFile.at(path)), str(path))
