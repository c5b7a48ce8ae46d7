"""Convert one group of a release's files, and verify it. Each role of file has its own command for both."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf_tools.writing.report import Report

from .. import convert_adapter
from ..conversion import convert
from ..reports import FileVerdict
from .inputs import Inputs
from .recipe import Entry
from .settings import Settings
from .wanted import Group

# Of the recipe's options, only these apply to a projector or an MTP head.
_FOR_SIDE_FILES = ("model_name", "mix", "requantize", "fp8_as_q8")


def convert_group(
    group: Group, kinds: list[str], inputs: Inputs, folder: Path, settings: Settings, *, dry_run: bool
) -> list[Report]:
    """Write the group's file in each of these types, from one read. A dry run makes every check, and writes nothing."""
    output = folder / f"{group.stem}{{FTYPE}}.gguf"
    running: dict[str, Any] = {"threads": settings.threads, "dry_run": dry_run, "progress": settings.progress}
    running["resume"] = True
    if group.adapter:
        adapter = inputs.adapters[group.adapter.name]
        return convert_adapter(adapter.source, output, outtype=kinds, **adapter.reading, **running)
    options = inputs.converting
    if group.role != "model":
        options = {name: value for name, value in options.items() if name in _FOR_SIDE_FILES} | {group.role: True}
    return convert(
        inputs.source,
        output,
        outtype=kinds,
        **inputs.reading,
        **options,
        **running,
        scheduler=None if "calibrate" in options else settings.scheduler,
        device=settings.device,
        layer_progress=settings.layer_progress,
    )


def verify_group(
    group: Group,
    paths: Sequence[Path],
    text_model: Path | None,
    inputs: Inputs,
    settings: Settings,
    entry: Entry,
) -> list[FileVerdict]:
    """A verdict on each file. An adapter runs on `text_model`, or if the release has none on disk, on a fresh one."""
    from ..verifying.verify import verify  # it needs the `verify` extra

    running: dict[str, Any] = {
        "device": settings.device,
        "threads": settings.threads,
        "progress": settings.layer_progress,
        "exact_only": entry.verify == "exact",
    }
    if group.adapter is None:
        limit = entry.max_kld if group.role == "model" else None
        return verify(inputs.source, paths, **inputs.reading, max_kld=limit, **running).files
    adapter, running["remote"] = inputs.adapters[group.adapter.name], inputs.reading["remote"]
    with tempfile.TemporaryDirectory(dir=paths[0].parent) as scratch:
        base = text_model or convert(inputs.source, scratch, **inputs.reading, threads=settings.threads).output
        return [verify(adapter.source, base, lora=path, **adapter.reading, **running).files[0] for path in paths]
