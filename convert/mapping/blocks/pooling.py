"""How a sentence-transformers model pools its tokens into one embedding."""

import re

from gguf import PoolingType

from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import Document, parse_json, read_text, validated

from ..builder import Model

_TYPES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class _Module(Document):
    path: str = ""
    type: str


class _Modules(Document):
    modules: list[_Module]


def add_pooling(model: Model) -> None:
    """Write the pooling type, if the folder has a modules.json. Raises `Error` for a module that llama.cpp lacks."""
    if not model.folder.has("modules.json"):
        return
    content = parse_json(read_text(model.folder.file("modules.json")), "modules.json")
    for module in validated(_Modules, {"modules": content}, "modules.json").modules:
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            pooling = _pooling_type(model, f"{module.path}/config.json")
            model.set({"pooling_type": pooling.value})
        elif kind not in ("Transformer", "Normalize"):  # llama.cpp's tools normalize by default
            raise Error(
                f"modules.json has a {kind:.40} module, which llama.cpp would not run. "
                "To get the embeddings from before it, remove it from a copy of the file."
            )


def _pooling_type(model: Model, name: str) -> PoolingType:
    if not re.fullmatch(r"\w[\w-]*/config\.json", name) or not model.folder.has(name):
        raise Error(f"modules.json names {name:.200}, which is not in the model's folder. Download the whole model.")
    settings = model.folder.json(name)
    # Older configs have a flag for each mode, in place of its name.
    enabled = [key for key, is_on in settings.items() if is_on]
    flags = [key.removeprefix("pooling_mode_") for key in enabled if key.startswith("pooling_mode_")]
    mode = str(settings.get("pooling_mode") or " and ".join(flags))
    if mode not in _TYPES:
        raise Error(f"{name} asks for the pooling '{mode:.80}'; llama.cpp has mean, cls and lasttoken. Choose one.")
    return _TYPES[mode]
