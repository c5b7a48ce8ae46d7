"""The library side of hf2gguf."""

import os
import time
from pathlib import Path
from typing import Unpack, overload

from gguf_tools.common.errors import Error
from gguf_tools.options import PathLike, check_options
from gguf_tools.pipeline import Order, choose, produce
from gguf_tools.runtimes.targets import target_named
from gguf_tools.storage.outputs import fill_template, names_folder
from gguf_tools.workers.threads import usable_cores
from gguf_tools.writing.report import Report

from .checkpoint.folder import LocalFolder
from .checkpoint.opening import open_folder
from .drafts.default_types import Wishes
from .drafts.description import Override, file_name, read_override
from .loading import draft_of, map_model
from .lora.folder import with_base
from .options import ConvertOptions

_REQUESTS_AT_ONCE = 8  # a thread that waits for the network needs no core


@overload
def convert(
    source: PathLike, output: PathLike | None = None, *, outtype: str = "auto", **options: Unpack[ConvertOptions]
) -> Report: ...
@overload
def convert(
    source: PathLike, output: PathLike | None = None, *, outtype: list[str], **options: Unpack[ConvertOptions]
) -> list[Report]: ...
def convert(
    source: PathLike,
    output: PathLike | None = None,
    *,
    outtype: str | list[str] = "auto",
    **options: Unpack[ConvertOptions],
) -> Report | list[Report]:
    """Convert a checkpoint, given as a folder or a Hub id, to a GGUF file. Raises `Error` if it cannot.

    The arguments are the options of `hf2gguf`. A list of types gives a file and a report for each.
    """
    started, vocab_only = time.perf_counter(), bool(options.get("vocab_only"))
    check_options(options, ConvertOptions)
    names, mix = [outtype] if isinstance(outtype, str) else outtype or ["auto"], bool(options.get("mix"))
    targets = [None if name.lower() == "auto" else target_named(name, mix=mix) for name in names]
    metadata = [Path(file)] if (file := options.get("metadata")) else []
    override = read_override(metadata[0]) if metadata else Override()
    override.name = options.get("model_name") or override.name
    remote = bool(options.get("remote") or options.get("scheduler"))  # workers do not have the driver's cache
    given = open_folder(source, options.get("revision"), remote=remote)
    folder = with_base(given, options.get("base"), remote=remote)
    if remote and not folder.is_local and not options.get("threads") and not options.get("calibrate"):
        options["threads"] = max(usable_cores(), _REQUESTS_AT_ONCE)
    model = map_model(
        folder,
        override,
        vocab_only=vocab_only,
        pre_tokenizer=options.get("pre_tokenizer"),
        drop_extra_tokens=bool(options.get("drop_extra_tokens")),
    )

    def path_for(label: str | None) -> Path:
        if output is not None and not names_folder(output):
            return fill_template(Path(output), label or "vocab")
        home = given.path if type(given) is LocalFolder else Path()
        return Path(output or home) / file_name(model.about, label or "vocab", vocab_only=vocab_only)

    draft = draft_of(model, Wishes(bool(options.get("requantize")), bool(options.get("fp8_as_q8"))))
    order = Order(os.fspath(source), [*folder.opened, *metadata], targets, path_for, options, started)
    if options.get("calibrate") or options.get("target_size") or options.get("target_bpw"):
        if vocab_only:
            raise Error("--vocab-only writes no weights, so there is nothing to calibrate. Leave one of them out.")
        from .calibrating.conversion import produce_calibrated

        reports = produce_calibrated(model, draft, order, options)
    else:
        reports = produce(draft, order, choose(draft, order))
    return reports if isinstance(outtype, list) else reports[0]
