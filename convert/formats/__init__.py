"""Source formats: one file for each producer, which turns its stored tensors into sources."""

import importlib
import pkgutil
from functools import cache
from typing import Any

from gguf_tools.common.errors import Error, nearest

from ..checkpoint.folder import Folder
from .base import Format


@cache
def _formats() -> list[type[Format]]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return Format.__subclasses__()


def detect_format(folder: Folder, config: dict[str, Any]) -> Format:
    holders = [config, *([config["text_config"]] if isinstance(config.get("text_config"), dict) else [])]
    given = [holder.get(key) for holder in holders for key in ("quantization_config", "compression_config")]
    inline: Any = next(filter(None, given), {})
    if not isinstance(inline, dict):
        raise Error("config.json: quantization_config is not an object. Correct it.")
    by_method = {method: kind for kind in _formats() for method in kind.methods}
    side_file = next((name for kind in _formats() for name in kind.side_files if folder.has(name)), None)
    method = inline.get("quant_method") or _implied_method(inline)
    if not method and side_file:
        owner = next(kind for kind in _formats() if side_file in kind.side_files)
        method = folder.json(side_file).get("quant_method") or owner.methods[0]
    if not method and not inline and "quantization" not in config:
        return Format({}, {})
    name = str(method or ("mlx" if "quantization" in config else "unnamed")).lower()[:80]
    if name not in by_method:
        raise Error(
            f"The quantization method '{name}' is not supported; the nearest is '{nearest(name, by_method)}', of "
            f"{', '.join(sorted(by_method))}. Convert the model that it was quantized from."
        )
    kind = by_method[name]
    return kind(inline, next((folder.json(file) for file in kind.side_files if folder.has(file)), {}))


def _implied_method(config: dict[str, Any]) -> str | None:
    """Older producers name no method."""
    if "quant_algo" in config or "quantization" in config:
        return "modelopt"
    return "bitsandbytes" if config.get("load_in_4bit") or config.get("load_in_8bit") else None
