"""What the files are compared with. It is computed once, however many there are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gguf_tools.common.errors import Error
from gguf_tools.container.parts import read_model
from gguf_tools.container.values import Metadata
from gguf_tools.options import PathLike, Progress
from gguf_tools.planning.plan import Plan
from gguf_tools.runtimes.architectures import architecture_name
from gguf_tools.tensors.sources import Source
from gguf_tools.workers.threads import thread_count
from gguf_tools.writing.write_plan import write_plans

from ..chunks import windows_of
from ..drafts.mapped import MappedModel
from .measures import log_softmax
from .runtime import RuntimeFailure, in_child
from .structure import sources_with_scales

if TYPE_CHECKING:
    from ..calibrating.prepared import Prepared


@dataclass(frozen=True)
class Sample:
    """The text to run, and where."""

    text: PathLike | None
    context: int | None
    chunks: int | None
    device: str
    threads: int | None


@dataclass(frozen=True)
class Reference:
    metadata: Metadata  # as a right file would have it
    tensors: Mapping[str, Source]
    vocabulary_file: Path  # a GGUF file with that metadata
    encode: Callable[[str], list[int]] | None  # the source's own tokenizer; None if that is llama.cpp's
    stop_tokens: set[int]
    windows: list[list[int]]
    outputs: list[Path]
    model: MappedModel | None = None
    prepared: "Prepared | None" = None

    @property
    def is_encoder(self) -> bool:
        return _is_encoder(self.metadata)


def _is_encoder(metadata: Metadata) -> bool:
    causal = metadata.get(f"{architecture_name(metadata)}.attention.causal")
    return causal is not None and not causal.decode()


def from_checkpoint(model: MappedModel, sample: Sample, folder: Path, progress: Progress | None) -> Reference:
    from ..calibrating.prepared import prepare

    prepared = prepare(model, sample.text, sample.device, sample.context, sample.chunks, sample.threads)
    outputs = [folder / f"{index}.npy" for index in range(len(prepared.batches))]
    for path, output in zip(outputs, prepared.runner.outputs(prepared.batches, progress=progress), strict=True):
        values = output[0].cpu().numpy()
        if not np.isfinite(values).all():
            raise Error("The source itself gives NaN or infinity in transformers. Download or export it again.")
        np.save(path, values if model.source.is_encoder else log_softmax(values))
    write_plans([{folder / "vocabulary.gguf": Plan(model.metadata, [])}])
    listed = [
        it.get("eos_token_id") for it in (model.source.config, model.source.folder.json("generation_config.json"))
    ]
    stops = {at for each in listed for at in (each if isinstance(each, list) else [each]) if isinstance(at, int)}
    return Reference(
        model.metadata,
        {name: mapped.source for name, mapped in model.tensors.items()},
        folder / "vocabulary.gguf",
        prepared.encode,
        stops,
        [batch[0].tolist() for batch in prepared.batches],
        outputs,
        model,
        prepared,
    )


def from_gguf(source: Path, sample: Sample, folder: Path) -> Reference:
    model = read_model(source)
    first = model.paths[0]
    try:
        windows = windows_of(
            sample.text,
            lambda text: in_child("vocabulary", first, [text])[0][0],
            model.metadata,
            sample.context,
            sample.chunks,
        )
        outputs = [folder / f"{index}.npy" for index in range(len(windows))]
        in_child("record", first, windows, _is_encoder(model.metadata), thread_count(sample.threads), outputs)
    except RuntimeFailure as failure:
        raise Error(f"llama.cpp cannot run the source {source}: {failure}. Check it with gguf-check.") from failure
    return Reference(model.metadata, sources_with_scales(model), first, None, set(), windows, outputs)
