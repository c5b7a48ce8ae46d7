"""A source model made ready to run on some text."""

from dataclasses import dataclass

import torch

from gguf_tools.options import PathLike
from gguf_tools.options.values import is_generated
from gguf_tools.workers.threads import thread_count

from ..chunks import check_sample, read_chunks
from ..drafts.mapped import MappedModel
from ..running.devices import open_device
from ..running.runner import LayerRunner
from ..running.sites import Site, sites_of
from ..running.text import Encode, source_tokenizer
from .generated import generate_chunks


@dataclass(frozen=True)
class Prepared:
    """A model's layer runner, the site of each matmul weight, the text, and the tokenizer that cut it."""

    runner: LayerRunner
    sites: dict[str, Site]
    batches: list[torch.Tensor]  # one chunk each, as [1, tokens]
    encode: Encode

    @property
    def tokens(self) -> int:
        """The number of tokens in all chunks."""
        return sum(batch.numel() for batch in self.batches)


def check_can_run(text: PathLike | None, device: str, context: int | None, chunks: int | None) -> None:
    """Raise `Error` for all that `prepare` would refuse whatever the model is. Call it before any download."""
    check_sample(None if is_generated(text) else text, context, chunks)
    open_device(device)


def prepare(
    model: MappedModel, text: PathLike | None, device: str, context: int | None, chunks: int | None, threads: int | None
) -> Prepared:
    """Tokenize `text`, or the built-in one, and set the model up on `device`. It also sets torch's thread count.

    If `text` is `self`, the model generates it. Raises `Error` if the device, the text or the model cannot be used.
    """
    torch.set_num_threads(thread_count(threads))
    opened_device = open_device(device)
    encode = source_tokenizer(model.source.folder, model.metadata)
    if is_generated(text):
        runner = LayerRunner(model.source, opened_device)
        tokens = generate_chunks(model, runner, encode, context, chunks)
    else:
        tokens = read_chunks(text, encode, model.metadata, context, chunks)  # first, as it fails sooner
        runner = LayerRunner(model.source, opened_device)
    batches = [torch.tensor([chunk]) for chunk in tokens]
    return Prepared(runner, sites_of(model.tensors, runner.parameters), batches, encode)
