"""What to publish."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from gguf_tools.codecs import encodable_type
from gguf_tools.common.errors import Error
from gguf_tools.common.sizes import byte_count
from gguf_tools.runtimes.targets import target_named
from gguf_tools.storage.documents import Document, read_text, validated
from gguf_tools.storage.inputs import InputFile

_NAME = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,80}"


class Entry(Document):
    """One model. Paths are relative to the recipe. A key that hf2gguf has as a flag means what that does."""

    model_config = ConfigDict(extra="forbid")

    source: str = Field(min_length=1, description="A Hub id or a folder.")
    name: str = Field(pattern=f"^{_NAME}$", description="Files are NAME-GGUF/NAME-TYPE.gguf.")
    types: list[Annotated[str, AfterValidator(str.lower)]] = Field(min_length=1, description="As --outtype takes them.")
    revision: str | None = None
    base: str | None = None
    repo: str | None = Field(None, pattern=f"^{_NAME}/{_NAME}$", description="Default: NAME-GGUF, of the token's user.")
    private: bool = Field(False, description="Applies when the repository is created.")
    remote: bool = False
    mix: bool = False
    requantize: bool = False
    fp8_as_q8: bool = False
    imatrix: str | None = None
    calibrate: str | None = None
    chunks: int | None = Field(None, ge=1)
    tensor_types: dict[str, str] = Field({}, description="From a pattern to a type; the first match wins.")
    tensor_type_file: str | None = None
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    split_max_size: int | str | None = Field(None, description="Default: the Hub's limit for one file.")
    max_kld: float | None = Field(None, ge=0, description="As in gguf-verify, which it makes a requirement.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            labels = [name if name == "auto" else target_named(name, mix=self.mix).name for name in self.types]
            for kind in filter(None, (*self.tensor_types.values(), self.output_tensor_type, self.token_embedding_type)):
                encodable_type(kind)
            byte_count(1 if self.split_max_size is None else self.split_max_size)
        except Error as error:
            raise ValueError(str(error).removesuffix(".")) from error
        if len(set(labels)) < len(labels):
            raise ValueError("types names one type twice")
        return self


class Recipe(Document):
    """recipe.toml, for gguf-publish."""

    model_config = ConfigDict(extra="forbid")

    schema_version: Literal[1] = 1
    model: list[Entry] = Field(min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for places in ([it.name.lower() for it in self.model], [it.repo.lower() for it in self.model if it.repo]):
            if len(set(places)) < len(places):
                raise ValueError("two models have one name or one repo, and would replace each other")
        return self


def read_recipe(path: Path) -> Recipe:
    try:
        content = tomllib.loads(read_text(InputFile.at(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML: {error}. Correct it.") from error
    return validated(Recipe, content, str(path))
