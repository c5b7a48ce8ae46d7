"""What to publish."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import click
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, create_model, model_validator

from gguf_tools.common.errors import Error
from gguf_tools.options.declaration import Declaration, declarations, parse_options
from gguf_tools.runtimes.targets import target_named
from gguf_tools.storage.documents import Document, read_text, validated
from gguf_tools.storage.inputs import InputFile

from ..options import ConvertOptions

_NAME = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,80}"
_SIDE_FILE_WORDS = ("mmproj", "mtp-", "dflash-", "eagle3-", "dspark-")
# The options of a conversion that a recipe can set.
RECIPE_OPTIONS = [declaration for declaration in declarations(ConvertOptions) if declaration.recipe_type]


def _key_for(declaration: Declaration) -> Any:
    limits = declaration.click_settings.get("type")
    least = limits.min if isinstance(limits, click.IntRange) else None
    return declaration.recipe_type, Field(declaration.default, description=declaration.help, ge=least)


_ConversionKeys: Any = create_model(
    "_ConversionKeys", __base__=Document, **{declaration.name: _key_for(declaration) for declaration in RECIPE_OPTIONS}
)


def _check_types(names: list[str], key: str, *, mix: bool = False) -> None:
    labels = [name if name == "auto" else target_named(name, mix=mix).name for name in names]
    if len(set(labels)) < len(labels):
        raise ValueError(f"{key} names one type twice")


def _as_list(given: object) -> object:
    """`true` stands for the type auto, and one type needs no brackets."""
    if isinstance(given, bool):
        return ["auto"] if given else []
    return [given] if isinstance(given, str) else given


_Types = list[Annotated[str, AfterValidator(str.lower)]]
_SideTypes = Annotated[_Types, BeforeValidator(_as_list, json_schema_input_type=bool | str | list[str])]


class AdapterEntry(Document):
    """A LoRA adapter for the model, which is published as a file of its own."""

    model_config = ConfigDict(extra="forbid")

    source: str = Field(min_length=1, description="A Hub id or a folder.")
    name: str = Field(pattern=f"^{_NAME}$", description="Its files are MODEL-lora-NAME_TYPE.gguf.")
    types: _Types = Field(["f16"], min_length=1)
    revision: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if word := next((word for word in _SIDE_FILE_WORDS if word in self.name), None):
            raise ValueError(f"llama-cli would take a file with '{word}' in its name for another kind of side file")
        return self


class Entry(_ConversionKeys):
    """One model. Paths are relative to the recipe. A key that hf2gguf has as a flag means what that does."""

    model_config = ConfigDict(extra="forbid")

    source: str = Field(min_length=1, description="A Hub id or a folder.")
    name: str = Field(pattern=f"^{_NAME}$", description="Files are NAME-GGUF/NAME-TYPE.gguf.")
    types: _Types = Field(min_length=1, description="As --outtype takes them.")
    revision: str | None = None
    base: str | None = None
    repo: str | None = Field(None, pattern=f"^{_NAME}/{_NAME}$", description="Default: NAME-GGUF, of the token's user.")
    private: bool = Field(False, description="Create the repository as private, and refuse a public one.")
    remote: bool = False
    verify: Literal["full", "exact", "none"] = Field(
        "full", description="All of gguf-verify, only its exact checks (for files that llama.cpp cannot hold), or none."
    )
    max_kld: float | None = Field(None, ge=0, description="As in gguf-verify, which it makes a requirement.")
    mmproj: _SideTypes = Field([], description="The types of the vision or audio projector, or true for auto.")
    mtp: _SideTypes = Field([], description="Likewise for the MTP head, which the model's files then go without.")
    adapter: list[AdapterEntry] = []

    def conversion_options(self) -> dict[str, Any]:
        """The keywords for `convert` that the entry sets to other than their defaults."""
        names = {declaration.name for declaration in RECIPE_OPTIONS}
        options: dict[str, Any] = self.model_dump(include=names, exclude_defaults=True)
        return options

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            options = parse_options(ConvertOptions, self.conversion_options())
            for key in ("types", "mmproj", "mtp"):
                _check_types(getattr(self, key), key, mix=options.mix)
            for adapter in self.adapter:
                _check_types(adapter.types, f"the adapter {adapter.name}")
        except Error as error:
            raise ValueError(str(error).removesuffix(".")) from error
        if self.max_kld is not None and self.verify != "full":
            raise ValueError(f'max_kld needs the files to be run, which verify = "{self.verify}" leaves out')
        if len({adapter.name.lower() for adapter in self.adapter}) < len(self.adapter):
            raise ValueError("two adapters have one name, and would replace each other")
        return self


class Recipe(Document):
    """recipe.toml, for gguf-publish."""

    model_config = ConfigDict(extra="forbid")

    schema_version: Literal[1] = 1
    model: list[Entry] = Field(min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [entry.name.lower() for entry in self.model]
        repos = [entry.repo.lower() for entry in self.model if entry.repo]
        for places in (names, repos):
            if len(set(places)) < len(places):
                raise ValueError("two models have one name or one repo, and would replace each other")
        return self


def read_recipe(path: Path) -> Recipe:
    """Raises `Error`, with every bad key, if the file is no valid recipe."""
    try:
        content = tomllib.loads(read_text(InputFile.at(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML: {error}. Correct it.") from error
    return validated(Recipe, content, str(path))
