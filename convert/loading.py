"""Open a checkpoint. Every command begins here, and every draft is made from what this gives."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gguf_tools.common.errors import Error
from gguf_tools.options import PathLike
from gguf_tools.storage.documents import validated

from .architectures import family_of
from .checkpoint.folder import Folder
from .checkpoint.inventory import read_tensors
from .checkpoint.mlx import from_mlx
from .checkpoint.opening import open_folder
from .formats import detect_format
from .lora.folder import AdapterFolder, is_adapter, with_base
from .lora.merging import Adapter, Merging
from .mapping.config import Config
from .mapping.family import Family
from .mapping.settings import check_settings
from .mapping.text_config import text_family, text_model
from .mapping.weights import Weights
from .options import MappingOptions, SourceOptions
from .tokenizer import Tokenizer, read_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A model whose config has been read. Its weights and tokenizer are opened, or downloaded, only if asked for."""

    folder: Folder  # for an adapter, its files over those of its base
    whole_config: dict[str, Any]  # config.json
    text_config: dict[str, Any]  # the part of it that describes the text model
    family: Family
    config: Config  # `text_config` as the family reads it
    adapter: Adapter | None
    warnings: list[str]  # it grows as more is read

    @property
    def given_folder(self) -> Folder:
        """The folder that the user named."""
        return self.adapter.folder.adapter if self.adapter else self.folder

    @cached_property
    def weights(self) -> Weights:
        """The tensors, with any adapter merged in. Only headers are read. Raises `Error` for a missing or bad file."""
        return self.open_weights()

    def open_weights(self) -> Weights:
        """Like `weights`, but anew, with none of them taken yet."""
        holder = self.adapter.folder.base if self.adapter else self.folder
        source_format = detect_format(holder, self.whole_config)
        named = self.whole_config.get("transformers_weights")
        tensors = read_tensors(holder, self.warnings, named if isinstance(named, str) else None)
        tensors = from_mlx(tensors, self.family.model_type, self.warnings)
        if self.adapter:
            tensors = self.adapter.over(tensors, tied=self.config.tie_word_embeddings)
            source_format = Merging(source_format, self.adapter)
        return Weights(self.folder.label, tensors, source_format)

    def tokenizer(self, options: MappingOptions) -> Tokenizer:
        """The tokenizer as llama.cpp's keys. Raises `Error` if llama.cpp has none like it."""
        return read_tokenizer(
            self.folder,
            self.text_config,
            self.config.vocab_size,
            self.warnings,
            pre_tokenizer=options.pre_tokenizer,
            drop_extra_tokens=options.drop_extra_tokens,
        )


def load(source: PathLike, options: SourceOptions) -> Checkpoint:
    """Open a folder or a Hub id, and find its family. Raises `Error` if it is no model that we can convert."""
    given = open_folder(source, options.revision, remote=options.remote)
    folder = with_base(given, options.base, commit=options.base_revision, remote=options.remote)
    if not folder.has("config.json"):
        raise Error(f"{folder.label} has no config.json. Give the folder that save_pretrained() wrote.")
    warnings: list[str] = []
    whole_config = folder.json("config.json")
    text_config = text_model(whole_config)
    family = text_family(whole_config, family_of, warnings)
    log.info("%s is a %s model", folder.label, family.model_type)
    adapter = Adapter(folder) if isinstance(folder, AdapterFolder) else None
    if adapter and adapter.embedding_rows:
        text_config = text_config | {"vocab_size": adapter.embedding_rows}
    if not adapter and is_adapter(folder):
        warnings.append(
            "The folder's own weights are converted, without its adapter. To merge it, pass it as --base too."
        )
    config = validated(family.config, text_config, "config.json")
    warnings += check_settings(config, text_config)
    return Checkpoint(folder, whole_config, text_config, family, config, adapter, warnings)
