"""A source model made ready to run on some text."""

from dataclasses import dataclass

import torch

from gguf_tools.options import PathLike
from gguf_tools.workers.threads import thread_count

from ..chunks import windows_of
from ..drafts.mapped import MappedModel
from ..running.devices import open_device
from ..running.runner import LayerRunner
from ..running.sites import Site, sites_of
from ..running.text import Encode, source_tokenizer


@dataclass(frozen=True)
class Prepared:
    runner: LayerRunner
    sites: dict[str, Site]
    batches: list[torch.Tensor]
    encode: Encode

    @property
    def tokens(self) -> int:
        return sum(batch.numel() for batch in self.batches)


def prepare(
    model: MappedModel, text: PathLike | None, device: str, context: int | None, chunks: int | None, threads: int | None
) -> Prepared:
    torch.set_num_threads(thread_count(threads))
    place, encode = open_device(device), source_tokenizer(model.source.folder, model.metadata)
    windows = windows_of(text, encode, model.metadata, context, chunks)
    runner = LayerRunner(model.source, place)
    batches = [torch.tensor([window]) for window in windows]
    return Prepared(runner, sites_of(model.tensors, runner.parameters), batches, encode)
