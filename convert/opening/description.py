"""The `general.*` keys: who made the model, under which licence, and how to sample from it."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
from pydantic import ConfigDict, Field

from gguf_tools.common import limits
from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import some
from gguf_tools.container.values import Kind, Metadata, array, natural, scalar
from gguf_tools.runtimes.model_names import fitted_to_phi3
from gguf_tools.storage.documents import Document, read_object, read_text, validated
from gguf_tools.storage.inputs import InputFile

from ..checkpoint.folder import Folder, LocalFolder
from ..lora.folder import AdapterFolder
from .front_matter import parse_front_matter, split_card
from .local_paths import holds_path
from .merged_card import merged_card

log = logging.getLogger(__name__)

_MAX_KEYS = limits.MAX_KEYS // 16  # the rest are for the model
_SAMPLING = {
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
}


def _key_of(field: str) -> str:
    return "general." + re.sub(r"^(license|source|sampling)_", r"\1.", field)


class Reference(Document):
    """A base model or a dataset."""

    model_config = ConfigDict(extra="forbid")

    name: str | None = None
    author: str | None = None
    version: str | None = None
    organization: str | None = None
    description: str | None = None
    url: str | None = None
    doi: str | None = None
    uuid: str | None = None
    repo_url: str | None = None


class Override(Reference):
    """The file that `--metadata` takes. Each key replaces what the model's own files give."""

    model_config = ConfigDict(alias_generator=_key_of)

    finetune: str | None = None
    basename: str | None = None
    quantized_by: str | None = None
    size_label: str | None = None
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    source_url: str | None = None
    source_doi: str | None = None
    source_uuid: str | None = None
    source_repo_url: str | None = None
    base_models: list[Reference] | None = None
    datasets: list[Reference] | None = None
    tags: list[str] | None = None
    languages: list[str] | None = None
    sampling_sequence: str | None = None
    sampling_top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    sampling_top_p: float | None = Field(None, ge=0, le=1)
    sampling_min_p: float | None = Field(None, ge=0, le=1)
    sampling_xtc_probability: float | None = Field(None, ge=0, le=1)
    sampling_xtc_threshold: float | None = Field(None, ge=0, le=1)
    sampling_temp: float | None = Field(None, ge=0, lt=1e9)
    sampling_penalty_last_n: int | None = Field(None, ge=-1, lt=1 << 31)
    sampling_penalty_repeat: float | None = Field(None, ge=0, lt=1e9)
    sampling_mirostat: int | None = Field(None, ge=0, le=2)
    sampling_mirostat_tau: float | None = Field(None, ge=0, lt=1e9)
    sampling_mirostat_eta: float | None = Field(None, ge=0, lt=1e9)


def read_override(path: Path | None, name: str | None = None) -> Override:
    """What `--metadata`'s file and `--model-name` give. Raises `Error` for an unknown key or a bad value."""
    content = read_object(InputFile.at(path, limits.MAX_SETTINGS_BYTES)) if path else {}
    override = validated(Override, content, str(path))
    override.name = name or override.name
    return override


def describe(folder: Folder, parameters: int, override: Override, warnings: list[Diagnostic]) -> gguf.Metadata:
    """What the model card, generation_config.json and the override say of the model. The last wins."""
    cards = [_sound_card(side, folder, warnings) for side in folder.sides]
    about = _from_card(folder, _joined(folder, cards), parameters)
    generation = folder.json("generation_config.json")
    for name, key in _SAMPLING.items():
        value = generation.get(name)
        if isinstance(value, int | float) and 0 <= value < 1e9:
            setattr(about, f"sampling_{key}", int(value) if key == "top_k" else float(value))
    for field, value in override.model_dump(exclude_none=True).items():
        setattr(about, field, value)
    about.name = about.name or folder.model_id or "model"
    if not about.size_label and parameters:
        about.size_label = gguf.size_label(parameters, parameters, 0, 0)
    return about


def read_card(folder: Folder) -> dict[str, Any]:
    """The front matter of a model's card, less each value that holds a local path. Raises `BrokenYaml` or `Error`.

    That of an adapter on its base describes the merge.
    """
    return _joined(folder, [_own_card(side, _homes(folder)) for side in folder.sides])


def _joined(folder: Folder, cards: list[dict[str, Any]]) -> dict[str, Any]:
    if not isinstance(folder, AdapterFolder):
        return cards[0]
    own, base = cards
    return merged_card(folder, own, base, _homes(folder))


def _sound_card(side: Folder, folder: Folder, warnings: list[Diagnostic]) -> dict[str, Any]:
    """The card of one side of the folder; an empty one, with a warning, if no keys can be made of it."""
    try:
        card = _own_card(side, _homes(folder))
        _from_card(side, card, 0)
    except Exception as error:  # a card is free-form, and the model is right without it
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        whose = "The model card" if side is folder.sides[0] else "The base's model card"
        text = f"{whose} in README.md is left out, because its YAML is broken: {cause:.200}"
        warnings.append(note("broken-card", "README.md", text))
        return {}
    return card


def _homes(folder: Folder) -> list[Path]:
    """A path in a card is from where the trainer ran, which is often here or above the model."""
    on_disk = [side.path.absolute() for side in folder.sides if isinstance(side, LocalFolder)]
    return [home for path in on_disk for home in (Path(), *path.parents[:2])]


def _own_card(folder: Folder, homes: list[Path]) -> dict[str, Any]:
    text = read_text(folder.file("README.md")) if folder.has("README.md") else ""
    card = parse_front_matter(split_card(text)[0])
    kept = _without_paths(card, homes)
    link = card.get("license_link")
    if isinstance(link, str) and _is_file_of(folder, link):
        kept["license_link"] = link
    if left_out := [key for key in card if kept.get(key) != card[key]]:
        log.info("Local paths are left out of the card's %s", some(left_out))
    return {key: value for key, value in kept.items() if value not in ("", "null", [])}


def _without_paths(value: Any, homes: list[Path]) -> Any:
    """None, for a string that holds one."""
    if isinstance(value, dict):
        return {key: kept for key, item in value.items() if (kept := _without_paths(item, homes)) is not None}
    if isinstance(value, list):
        return [kept for item in value if (kept := _without_paths(item, homes)) not in (None, {})]
    return None if holds_path(value, homes) else value


def _is_file_of(folder: Folder, link: str) -> bool:
    return bool(re.fullmatch(r"(\./)?(\w[\w.-]*/)*\w[\w.-]*", link)) and folder.has(link.removeprefix("./"))


def _from_card(folder: Folder, card: dict[str, Any], parameters: int) -> gguf.Metadata:
    # No local path goes in: the config's `_name_or_path` often is one.
    known = {"_name_or_path": folder.model_id}
    about = gguf.Metadata.apply_metadata_heuristic(gguf.Metadata(), card, known, None, parameters)
    about.name = about.name or "model"
    if len(general_keys(about)) > _MAX_KEYS:  # it also raises for a value that no key can hold
        raise ValueError(f"it gives more keys than the limit of {_MAX_KEYS}")
    return about


def identity_keys(architecture: str, kind: str) -> Metadata:
    """The two keys that every file begins with. `kind` is "model", "mmproj" or "adapter"."""
    return {gguf.Keys.General.ARCHITECTURE: natural(architecture), gguf.Keys.General.TYPE: natural(kind)}


def general_keys(about: gguf.Metadata) -> Metadata:
    """The description as keys, named and typed as the `gguf` package writes them."""
    writer = gguf.GGUFWriter(None, "none")
    about.set_gguf_meta_model(writer)
    keys: Metadata = {}
    for key, item in writer.kv_data[0].items():
        if key == gguf.Keys.General.ARCHITECTURE:
            continue
        if item.type == gguf.GGUFValueType.ARRAY:
            keys[key] = array(Kind.STRING, item.value)
        else:
            keys[key] = scalar(Kind(item.type), item.value)
    return keys


def file_name(about: gguf.Metadata, type_name: str, *, vocab_only: bool) -> str:
    """By the GGUF naming convention, as llama.cpp's converter names its files."""
    size, kind = (None, None) if vocab_only else (about.size_label, type_name)
    name = gguf.naming_convention(
        about.name, about.basename, about.finetune, about.version, size, kind, "vocab" if vocab_only else None
    )
    return _safe_name(name)


def adapter_file_name(about: gguf.Metadata, type_name: str) -> str:
    """Like `file_name`, for a LoRA adapter."""
    parts = (about.name, about.basename, about.finetune, about.version, about.size_label)
    return _safe_name(gguf.naming_convention(*parts, type_name, "LoRA"))


def _safe_name(name: str) -> str:
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]', "-", name).lstrip(".")[-200:] + ".gguf"


def side_file_name(prefix: str, about: gguf.Metadata, type_name: str) -> str:
    """The name of a file that goes with a model, such as its projector. It has no size in it."""
    return prefix + file_name(replace(about, size_label=None), type_name, vocab_only=False)


def fit_name(about: gguf.Metadata, strips_like_phi3: bool, warnings: list[Diagnostic]) -> None:
    """llama.cpp strips spaces after special tokens if, and only if, the name looks like Phi-3's."""
    given = about.name or ""
    about.name = fitted_to_phi3(given, is_phi3=strips_like_phi3)
    if about.name != given:
        text = f"The name is written as '{about.name}': llama.cpp tokenizes by whether it holds 'phi-3'."
        warnings.append(note("name-changed", "general.name", text))
