"""Chat templates, chosen as transformers chooses them."""

import re
from pathlib import PurePosixPath

from gguf_tools.container.values import Kind, Metadata, array, natural
from gguf_tools.storage.documents import read_text

from ..checkpoint.folder import Folder
from .files import TokenizerConfig

_KEY = "tokenizer.chat_template"


def template_keys(folder: Folder, config: TokenizerConfig) -> Metadata:
    templates = _from_files(folder) or _inline(config)
    if not templates and isinstance(legacy := folder.json("chat_template.json").get("chat_template"), str):
        templates = {"default": legacy}
    keys = {_KEY: natural(templates.pop("default"))} if "default" in templates else {}
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}
    if named:
        keys |= {f"{_KEY}.{name}": natural(text) for name, text in named.items()}
        keys[f"{_KEY}s"] = array(Kind.STRING, list(named))
    return keys


def _from_files(folder: Folder) -> dict[str, str]:
    names = {"default": "chat_template.jinja"} if folder.has("chat_template.jinja") else {}
    for name in folder.names("additional_chat_templates"):
        path = PurePosixPath(name)
        if path.suffix == ".jinja" and not path.name.startswith("."):
            names[path.stem] = name
    return {template: read_text(folder.file(name)) for template, name in names.items()}


def _inline(config: TokenizerConfig) -> dict[str, str]:
    given = config.chat_template
    if isinstance(given, list):
        return {entry.name: entry.template for entry in given}
    return {"default": given} if isinstance(given, str) and given else dict(given or {})
