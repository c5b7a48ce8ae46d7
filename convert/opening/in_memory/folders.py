"""Open a model in memory as a source. Its config and its tokenizer go to a temporary folder, and no weight does."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers
import transformers
import yaml

from gguf_tools.common.errors import Error, some
from gguf_tools.common.system_errors import os_errors
from gguf_tools.storage.documents import read_text

from ...checkpoint.folder import Folder, HeldFolder
from ...checkpoint.opening import open_folder
from ...checkpoint.raw import RawTensor
from ...lora.folder import CONFIG, AdapterFolder
from ...lora.kinds import ACTIVATED, ACTIVATED_NO_WAY, MERGE_HERE
from ...mapping.text_config import text_model
from ...options import AdapterOptions, CheckpointOptions
from ..adapter import AdapterSource
from ..from_checkpoint import CheckpointSource
from ..source import ModelSource
from . import LoadedModel, LoadedTokenizer
from .active_adapter import ActiveAdapter, active_adapter
from .modules import SAVE_IT, HeldModel
from .origin import origin_of
from .stored_form import stored_form


@contextlib.contextmanager
def open_in_memory(
    model: LoadedModel, tokenizer: LoadedTokenizer | None, reading: CheckpointOptions | AdapterOptions
) -> Iterator[tuple[str, ModelSource]]:
    """What reports call the model, and the model as a source, for the time of the block. Raises `Error` if refused."""
    held = HeldModel(model)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin | None):
        raise Error(f"tokenizer takes a tokenizer or a processor of transformers, not a {type(tokenizer).__name__}.")
    with os_errors("write", Path(tempfile.gettempdir())):
        temporary = tempfile.TemporaryDirectory(prefix="hf2gguf-")
    with temporary as home:
        folders = _Folders(held, Path(home))
        if isinstance(reading, AdapterOptions):
            yield folders.label, AdapterSource(folders.apart(tokenizer, reading), reading)
        else:
            _require_tokenizer(tokenizer, reading)
            yield folders.label, CheckpointSource(folders.merged(tokenizer), reading)


def _require_tokenizer(tokenizer: LoadedTokenizer | None, reading: CheckpointOptions) -> None:
    """The origin's would do no harm only if training had changed neither a token nor the template."""
    wants_projector = reading.projector.mmproj or reading.projector.with_mmproj
    if wants_projector and not isinstance(tokenizer, transformers.ProcessorMixin):
        raise Error("A projector needs the settings of the model's processor. Give that as `tokenizer`.")
    if tokenizer is None and not (reading.layout.ple_only or reading.layout.target_model_dir):
        raise Error("A model in memory has no tokenizer of its own. Give the one that it is used with as `tokenizer`.")


class _Folders:
    def __init__(self, held: HeldModel, home: Path) -> None:
        self._held, self._home = held, home
        self._origin = origin_of(str(held.model.config.name_or_path or ""), held.class_name)
        self._card: dict[str, Any] = {"base_model": self._origin.hub_id} if self._origin.hub_id else {}
        self.label = f"{held.class_name} in memory"

    def merged(self, tokenizer: LoadedTokenizer | None) -> Folder:
        """The model, under any adapter that is active."""
        held, card = self._held, self._card | self._origin.licence()
        adapter, files = active_adapter(held, is_kept_apart=False), _config_files(held)
        method = (json.loads(files["config.json"]).get("quantization_config") or {}).get("quant_method")
        if method not in (None, "bitsandbytes"):  # their kernels may have repacked the weights
            raise Error(f"Weights that are quantized by {method} are not read from memory. {SAVE_IT}")
        base = self._folder("model", files, card, stored_form(held.model, held.state(held.parts)))
        if tokenizer is not None:
            with os_errors("write", base.path):
                tokenizer.save_pretrained(base.path)
        return self._over(base, adapter, card) if adapter else self._protecting_origin(base)

    def apart(self, tokenizer: LoadedTokenizer | None, reading: AdapterOptions) -> Folder:
        """The active adapter, over a base that has only a config."""
        adapter = active_adapter(self._held, is_kept_apart=True)
        if adapter is None:
            raise Error(
                f"{self.label} has no active LoRA adapter. Activate one, or convert the model with hf2gguf.convert()."
            )
        own = self._folder("model", _config_files(self._held), {}, ())
        base = own if reading.base is None else open_folder(reading.base, reading.base_revision)
        if original := (self._origin.folder if base is own else base):
            remedy = ACTIVATED_NO_WAY if ACTIVATED in adapter.config else MERGE_HERE
            _require_same_tokens(own, tokenizer, original, remedy)
        return self._over(base, adapter, self._card)

    def _over(self, base: Folder, adapter: ActiveAdapter, card: dict[str, Any]) -> Folder:
        tensors = [tensor.raw(name) for name, tensor in adapter.tensors.items()]
        folder = AdapterFolder(self._folder("adapter", {CONFIG: json.dumps(adapter.config)}, card, tensors), base)
        folder.label = self.label
        return self._protecting_origin(folder)

    def _folder(
        self, name: str, files: dict[str, str], card: dict[str, Any], tensors: Sequence[RawTensor]
    ) -> HeldFolder:
        path = self._home / name
        with os_errors("write", path):
            path.mkdir()
            for file, text in (files | ({"README.md": f"---\n{yaml.safe_dump(card)}---\n"} if card else {})).items():
                (path / file).write_text(text, encoding="utf-8")
        return HeldFolder(path, self.label, self._origin.name, tensors)

    def _protecting_origin(self, folder: Folder) -> Folder:
        """No output replaces a file beside a config that was read. The weights may still be mapped from those."""
        if self._origin.folder and self._origin.folder.has("config.json"):
            folder.opened += self._origin.folder.fetch(["config.json"])
        return folder


def _config_files(held: HeldModel) -> dict[str, str]:
    """As `save_pretrained` writes them, but that changes the model's own config."""
    model, config = held.model, copy.deepcopy(held.model.config)
    config.dtype, config.architectures = str(model.dtype).removeprefix("torch."), [held.class_name]
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
    return files


def _require_same_tokens(own: Folder, tokenizer: Any, base: Folder, remedy: str) -> None:
    """Raise `Error` if the embedding was resized, or the tokenizer has tokens that the base's lacks."""
    now, before = (text_model(each.json("config.json")).get("vocab_size") for each in (own, base))
    cause = f"{now} tokens, and the base has {before}" if now and before and now != before else None
    if not cause and tokenizer is not None and base.has("tokenizer.json"):
        known = tokenizers.Tokenizer.from_str(read_text(base.file("tokenizer.json"))).get_vocab()
        added = getattr(tokenizer, "tokenizer", tokenizer).get_added_vocab()
        if new := [token for token, index in added.items() if known.get(token) != index]:
            cause = f"the new tokens {some(new)}"
    if cause:
        raise Error(f"The adapter was trained with {cause}. An adapter file cannot change the vocabulary. {remedy}")
