"""How a sentence-transformers model pools its tokens into one embedding."""

import re
from typing import Any

from gguf import PoolingType

from gguf_tools.common.diagnostics import note
from gguf_tools.common.errors import Error
from gguf_tools.runtimes import pooling
from gguf_tools.runtimes.architectures import architecture_named
from gguf_tools.storage.documents import Document, parse_json, read_text, validated

from ...checkpoint.folder import Folder
from ..builder import Model

_TYPES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
# llama.cpp's tools normalize by default, and `dense_modules.py` deals with Dense.
_WITHOUT_KEYS = ("Transformer", "Normalize", "Dense")


class SentenceModule(Document):
    """One step of a sentence-transformers model, as modules.json lists it."""

    path: str = ""
    type: str

    @property
    def kind(self) -> str:
        """The name of its class, such as `Pooling`."""
        return self.type.rpartition(".")[2]


class _Modules(Document):
    modules: list[SentenceModule]


def modules_of(folder: Folder) -> list[SentenceModule]:
    """The steps in modules.json; none if there is no such file. Raises `Error` if it is damaged."""
    if not folder.has("modules.json"):
        return []
    content = parse_json(read_text(folder.file("modules.json")), "modules.json")
    return validated(_Modules, {"modules": content}, "modules.json").modules


def module_settings(folder: Folder, module: SentenceModule) -> dict[str, Any]:
    """The content of a module's config.json. Raises `Error` if it is not in the model's folder."""
    name = f"{module.path}/config.json"
    if not re.fullmatch(r"\w[\w-]*", module.path) or not folder.has(name):
        raise Error(f"modules.json names {name:.200}, which is not in the model's folder. Download the whole model.")
    return folder.json(name)


def _cannot_run(module: SentenceModule) -> Error:
    """The error for a module that llama.cpp lacks."""
    return Error(
        f"modules.json has a {module.kind:.40} module, which llama.cpp would not run. "
        "To get the embeddings from before it, remove it from a copy of the file."
    )


def add_pooling(model: Model) -> None:
    """Write modules.json's pooling, or warn that there is none. Raises `Error` for a module that llama.cpp lacks."""
    for module in modules_of(model.folder):
        if module.kind == "Pooling":
            if model.scores:
                raise _cannot_run(module)
            model.set({"pooling_type": _pooling_type(model.folder, module).value})
        elif module.kind not in _WITHOUT_KEYS and not (module.kind == "LogitScore" and model.scores):
            raise _cannot_run(module)
    if f"{model.architecture}.{pooling.KEY}" in model.keys:
        return
    if model.is_headless:  # it is llama.cpp's default, but tells Ollama and us that the file is not for chats
        model.set({pooling.KEY: PoolingType.NONE.value})
    if model.is_headless or architecture_named(model.architecture).is_encoder:
        text = (
            "No modules.json says how to pool the tokens' states into one embedding, so the file gives them all. "
            f"llama-server's /v1/embeddings refuses that, and Ollama may crash. {pooling.CHOICE} --pooling none says "
            "that you want each token's state."
        )
        model.warnings.append(note(pooling.NO_POOLING, "modules.json", text))


def _pooling_type(folder: Folder, module: SentenceModule) -> PoolingType:
    settings = module_settings(folder, module)
    # Older configs have a flag for each mode, in place of its name.
    enabled = [key for key, is_on in settings.items() if is_on]
    flags = [key.removeprefix("pooling_mode_") for key in enabled if key.startswith("pooling_mode_")]
    mode = str(settings.get("pooling_mode") or " and ".join(flags))
    if mode not in _TYPES:
        raise Error(
            f"{module.path}/config.json asks for the pooling '{mode:.80}'; llama.cpp has mean, cls and lasttoken. "
            "Choose one."
        )
    return _TYPES[mode]
