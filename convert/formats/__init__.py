"""Source formats: one file for each producer, which turns its stored tensors into sources."""

import importlib
import logging
import pkgutil
from functools import cache
from typing import Any

from gguf_tools.common.errors import Error, nearest

from ..checkpoint.folder import Folder
from .base import FORMATS, SIDE_FILE_MARK, Format

logger = logging.getLogger(__name__)


def detect_format(folder: Folder, config: dict[str, Any]) -> Format:
    """The format that a checkpoint's config.json or side files name, or plain floats if they name none.

    Raises `Error` if the method is not supported, or its settings are invalid.
    """
    inline = _inline_config(config)
    if inline or "quantization" in config or any(SIDE_FILE_MARK in name for name in folder.names()):
        _import_producers()
    method = inline.get("quant_method") or _implied_method(inline) or _side_file_method(folder)
    if method == "modelopt" and _lists_parameter_groups(folder):
        method = "inkling2"
    if not method:
        if "quantization" in config:
            method = "mlx"
            inline = config["quantization"] if isinstance(config["quantization"], dict) else inline
        elif inline:
            method = "unnamed"
        else:
            logger.info("Source format of %s: plain floats", folder.label)
            return Format({}, {})

    name = str(method).lower()[:80]
    if name not in FORMATS:
        raise Error(
            f"The quantization method '{name}' is not supported; the nearest is '{nearest(name, FORMATS)}', of "
            f"{', '.join(sorted(FORMATS))}. Convert the model that it was quantized from."
        )
    logger.info("Source format of %s: %s", folder.label, name)
    kind = FORMATS[name]
    side_file = _side_file(folder, kind)
    return kind(inline, folder.json(side_file) if side_file else {})


@cache
def _import_producers() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


def _inline_config(config: dict[str, Any]) -> dict[str, Any]:
    """The quantization settings in config.json, at its top level or in its `text_config`."""
    holders = [config]
    if isinstance(config.get("text_config"), dict):
        holders.append(config["text_config"])
    for holder in holders:
        settings = holder.get("quantization_config") or holder.get("compression_config")
        if not settings:
            continue
        if not isinstance(settings, dict):
            raise Error("config.json: quantization_config is not an object. Correct it.")
        return settings
    return {}


def _side_file(folder: Folder, kind: type[Format]) -> str | None:
    return next((name for name in kind.side_files if folder.has(name)), None)


def _side_file_method(folder: Folder) -> object:
    """The method that a producer's own file names, or else implies by being there."""
    for kind in sorted(FORMATS.values(), key=lambda it: "modelopt" not in it.methods):  # Inkling 2's file has its name
        if name := _side_file(folder, kind):
            return folder.json(name).get("quant_method") or kind.methods[0]
    return None


def _lists_parameter_groups(folder: Folder) -> bool:
    """Inkling 2's config.json claims ModelOpt's format. Only its hf_quant_config.json shows that it has its own."""
    name = _side_file(folder, FORMATS["inkling2"])
    return name is not None and "model" in folder.json(name)


def _implied_method(config: dict[str, Any]) -> str | None:
    """Older producers name no method."""
    if "quant_algo" in config or "quantization" in config:
        return "modelopt"
    return "bitsandbytes" if config.get("load_in_4bit") or config.get("load_in_8bit") else None
