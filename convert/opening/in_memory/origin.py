"""What is at hand of the checkpoint that a model in memory was loaded from."""

import logging
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub as hub

from gguf_tools.common.errors import Error

from ...checkpoint.folder import LocalFolder
from ...checkpoint.hub.timeouts import time_limited
from ..description import read_card
from ..front_matter import BrokenYaml

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedFrom:
    """A model's folder on disk or in the Hub's cache. It may be gone, or there may never have been one."""

    name: str  # with no path, and no organization: that did not make the model as it is now
    folder: LocalFolder | None = None

    @property
    def hub_id(self) -> str | None:
        """Its id, if the folder is in the Hub's cache."""
        return self.folder.model_id if self.folder and "/" in self.folder.model_id else None

    def licence(self) -> dict[str, Any]:
        """The licence's keys from its card. transformers does not download a card, so that may be done here."""
        if self.folder is None:
            return {}
        if self.hub_id and not self.folder.has("README.md"):
            try:
                with time_limited():
                    hub.hf_hub_download(self.hub_id, "README.md", revision=self.folder.path.name)
            except Exception as error:  # the weights are at hand, and must not be lost for want of a network
                log.info("The card of %s cannot be had: %s", self.hub_id, error)
        try:
            card = read_card(self.folder)
        except (BrokenYaml, Error) as error:
            log.info("The card of %s cannot be read: %s", self.name, error)
            return {}
        return {key: card[key] for key in ("license", "license_name", "license_link") if key in card}


def origin_of(name_or_path: str, class_name: str) -> LoadedFrom:
    """The origin that a model's config names. The Hub is not asked: a folder that is gone may look like an id."""
    if not name_or_path:
        return LoadedFrom(class_name)
    config: object = Path(name_or_path, "config.json")
    if not Path(name_or_path).is_dir():
        try:
            config = hub.try_to_load_from_cache(name_or_path, "config.json")
        except ValueError:  # it is no id
            config = None
    if not isinstance(config, str | Path):
        return LoadedFrom(PureWindowsPath(name_or_path).name or class_name)
    folder = LocalFolder(Path(config).parent)
    return LoadedFrom(folder.model_id.rpartition("/")[2] or class_name, folder)
