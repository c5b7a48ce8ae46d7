"""Hand the pipeline a source that is a folder, a Hub id or a model in memory."""

import os
from dataclasses import replace

from gguf_tools.common.errors import Error
from gguf_tools.common.extras import require_extra
from gguf_tools.options import PathLike
from gguf_tools.storage.targets import names_folder
from gguf_tools.writing.report import Report

from ..opening.in_memory import LoadedModel, LoadedTokenizer
from ..options import AdapterOptions, CheckpointOptions
from ..pipeline.produce import produce
from ..pipeline.request import Request


def produce_from(source: PathLike | LoadedModel, tokenizer: LoadedTokenizer | None, request: Request) -> list[Report]:
    """Carry out the request, with `source` for its location. Raises `Error` for an option that such a source lacks."""
    if isinstance(source, str | os.PathLike):
        if tokenizer is not None:
            raise Error(f"`tokenizer` is for a model in memory. Leave it out, or save it into {source}.")
        return produce(replace(request, location=source))

    reading = request.reading
    assert isinstance(reading, CheckpointOptions | AdapterOptions)
    _check_options(request, reading)
    require_extra("torch", "torch", "transformers", "tokenizers")
    try:
        from ..opening.in_memory.folders import open_in_memory
    except ImportError as error:  # the trainer may have installed another transformers
        raise Error(
            f"A model in memory needs the transformers of this package's `torch` extra ({error}). Install that, or "
            "save the model and convert its folder."
        ) from error

    with open_in_memory(source, tokenizer, reading) as (label, opened):
        return produce(replace(request, location=label), opened)


def _check_options(request: Request, reading: CheckpointOptions | AdapterOptions) -> None:
    for keyword, why in (("scheduler", "no worker can read it"), ("resume", "it does not outlive the run")):
        if getattr(request.run, keyword):
            raise Error(f"`{keyword}` is not for a model in memory: {why}. Leave it out, or save the model first.")
    if isinstance(reading, CheckpointOptions):
        name, source = reading.mapping.model_name, reading.source
        given = {"base": source.base, "remote": source.remote, "mistral_format": source.mistral_format}
        given |= {"revision": source.revision, "base_revision": source.base_revision}
    else:
        name = reading.model_name
        given = {"revision": reading.revision, "base_revision": None if reading.base else reading.base_revision}
    if keywords := [f"`{keyword}`" for keyword, value in given.items() if value]:
        raise Error(f"A model in memory is not opened from anywhere. Leave out {' and '.join(keywords)}.")
    # It would be named as its base is, and could replace the base's file or an earlier run's.
    if not name and any(output.path is None or names_folder(output.path) for output in request.outputs):
        raise Error("A model in memory has no name of its own. Give the output file's, or a `model_name`.")
