"""Name the tool that quantized a checkpoint, as its config states it."""

from typing import Any

from gguf_tools.common.records import readable

from ..formats import detect_format
from ..opening.loading import Checkpoint

_MOST_CHARACTERS = 80


def producer_of(checkpoint: Checkpoint) -> str | None:
    """Its name and any version, or else the name of the format. None for plain floats. The text is the source's."""
    folder, config = checkpoint.weights_folder, checkpoint.whole_config
    kind = detect_format(folder, config)
    holders = (config, checkpoint.text_config)
    tables = [holder.get(key) for holder in holders for key in ("quantization_config", "compression_config")]
    tables += [folder.json(name) for name in kind.side_files if folder.has(name)]
    settings = {key: value for table in reversed(tables) if isinstance(table, dict) for key, value in table.items()}
    method = settings.get("quant_method") or next(iter(kind.methods), None)
    words = [word for word in _stated(settings, method) if isinstance(word, str)]
    return readable(" ".join(words)[:_MOST_CHARACTERS]) or None


def _stated(settings: dict[str, Any], method: object) -> tuple[object, object]:
    match settings:
        case {"producer": {"name": str(name)} as producer}:
            return name, producer.get("version")
        case {"autoround_version": version}:  # also where it writes another tool's format
            return "auto-round", version
        case {"version": str(version)} if version[:1].isdigit():  # AWQ's is the name of a layout
            return method, version
    return method, None
