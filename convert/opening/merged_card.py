"""The front matter of a model that is an adapter merged into its base."""

import re
from pathlib import Path
from typing import Any

from ..lora.folder import CONFIG, AdapterFolder
from .local_paths import holds_path

_LICENSE = ("license", "license_name", "license_link")
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


def merged_card(folder: AdapterFolder, own: dict[str, Any], base: dict[str, Any], homes: list[Path]) -> dict[str, Any]:
    """The adapter's `own` card, with what it leaves unsaid of the `base`'s that holds for the merge too.

    Neither card holds a local path. `homes` are the folders from which the adapter's config may give one.
    """
    card = {key: base[key] for key in ("language", "pipeline_tag") if key in base} | own
    if own.get("license") == "unknown" and "license" in base:
        del card["license"]
    # One licence's name or link must not stand beside another licence.
    if all(card.get(key) in (None, base.get(key)) for key in ("license", "license_name")):
        card = {key: base[key] for key in _LICENSE if key in base} | card
    if isinstance(tags := own.get("tags"), list):  # PEFT's own says that the model is an adapter
        card["tags"] = [tag for tag in tags if not str(tag).startswith("base_model:adapter:")]
    card["base_model"] = _base_model(folder, own.get("base_model"), homes) or base.get("base_model")
    return {key: value for key, value in card.items() if value not in (None, [])}


def _base_model(folder: AdapterFolder, stated: Any, homes: list[Path]) -> Any:
    """PEFT copies the config's name for the base into the card, so only another name is the author's own."""
    named = folder.adapter.json(CONFIG).get("base_model_name_or_path")
    if stated and stated not in (named, [named]):
        return stated
    if _HUB_ID.fullmatch(folder.base.model_id) or not folder.base.is_local:
        return folder.base.model_id
    is_on_the_hub = isinstance(named, str) and _HUB_ID.fullmatch(named) and not holds_path(named, homes)
    return named if is_on_the_hub else None
