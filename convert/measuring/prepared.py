"""A source model made ready to run on some text."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch

from gguf_tools.options import PathLike
from gguf_tools.options.values import as_file, is_corpus, is_generated
from gguf_tools.tensors.names import OUTPUT, TOKEN_EMBEDDING, without_layer
from gguf_tools.workers.threads import thread_count

from ..mapping.builder import Role
from ..opening.mapped import MappedModel
from ..running.devices import open_device
from ..running.hadamard import folded_parameters
from ..running.runner import LayerRunner
from ..running.sites import Site, sites_of
from ..running.text import Encode, source_tokenizer
from ..text.chunks import CONTEXT, DEFAULT_CHUNKS, GENERATED_CHUNKS, check_sample, read_chunks
from ..text.corpus import corpus_chunks, interleaved, own_share
from .generated import generate_chunks

_FEW_CHUNKS = 4


@dataclass(frozen=True)
class Prepared:
    """A model's layer runner, the site of each matmul weight, the text, and the tokenizer that cut it."""

    runner: LayerRunner
    sites: dict[str, Site]
    batches: list[torch.Tensor]  # one chunk each, as [1, tokens]
    encode: Encode
    model: MappedModel

    @cached_property
    def lookups(self) -> dict[str, Site]:
        """The site of each embedding."""
        return sites_of(self.model.tensors, self.runner.parameters, Role.EMBEDDING)

    @cached_property
    def sites_with_head(self) -> dict[str, Site]:
        """With the token embedding too, if llama.cpp uses it as the head."""
        embedding = self.lookups.get(TOKEN_EMBEDDING)
        if embedding is None or OUTPUT in self.model.tensors or self.runner.is_encoder:
            return self.sites
        return self.sites | {TOKEN_EMBEDDING: Site(self.runner.model.head_name, embedding.source, slice(None))}

    @cached_property
    def routers(self) -> set[str]:
        """The parameters that choose experts."""
        floats = sites_of(self.model.tensors, self.runner.parameters, Role.FLOAT)
        return {site.parameter for name, site in floats.items() if without_layer(name) == "ffn_gate_inp.weight"}

    @cached_property
    def folded(self) -> set[str]:
        """The parameters whose inputs are seen after a Hadamard rotation."""
        return folded_parameters(self.model.source.folded, self.runner.parameters)

    @property
    def experts_used(self) -> int:
        """How many experts a router chooses for each token."""
        return int(np.max(self.model.metadata[f"{self.model.architecture}.expert_used_count"].decode()))

    @cached_property
    def queries_and_keys(self) -> set[str]:
        """The parameters whose outputs matter only in a few directions, which other text shares."""
        names = ("attn_q.weight", "attn_k.weight")
        return {site.parameter for name, site in self.sites.items() if without_layer(name) in names}

    def few_batches(self, *, others: bool = False) -> list[torch.Tensor]:
        """Some chunks, spread over the text. The `others` lie between them, if there are enough."""
        stride = max(len(self.batches) // _FEW_CHUNKS, 1)
        return self.batches[stride // 2 if others else 0 :: stride][:_FEW_CHUNKS]

    @property
    def tokens(self) -> int:
        """The number of tokens in all chunks."""
        return sum(batch.numel() for batch in self.batches)


def check_can_run(text: PathLike | None, device: str, context: int | None, chunks: int | None) -> None:
    """Raise `Error` for all that `prepare` would refuse whatever the model is. Call it before any download."""
    check_sample(as_file(text), context, chunks)
    open_device(device)


def prepare(
    model: MappedModel,
    text: PathLike | None,
    device: str,
    context: int | None,
    chunks: int | None,
    threads: int | None,
    *,
    broadened: bool = False,
    is_exact: bool = True,
) -> Prepared:
    """Tokenize `text`, and set the model up on `device`. It also sets torch's thread count.

    `text` is a file, `builtin`, `self`, or None for gguf-verify's own. GPTQ and budgets would overfit a narrow one, so
    they take it `broadened`: it gives at most half of the chunks, None gives none, and the corpus gives the rest.
    Raises `Error` if the device, the text or the model cannot be used.
    """
    torch.set_num_threads(thread_count(threads))
    opened_device = open_device(device)
    encode = source_tokenizer(model.source.folder, model.metadata)
    make_runner = cache(lambda: LayerRunner(model.source, opened_device, is_exact=is_exact))  # a bad text fails sooner

    def chunks_of(source: PathLike | None, most: int | None) -> list[list[int]]:
        if is_generated(source):
            return _generated_once(model, make_runner(), encode, context, most)
        if is_corpus(source):
            return corpus_chunks(encode, model.metadata, context, most)
        return read_chunks(source, encode, model.metadata, context, most)

    if broadened:
        count = chunks or DEFAULT_CHUNKS
        tokens = [] if text is None or is_corpus(text) else chunks_of(text, own_share(count))
        if len(tokens) < count:
            tokens = interleaved(tokens, corpus_chunks(encode, model.metadata, context, count - len(tokens)))
    else:
        tokens = chunks_of(text, chunks)
    runner = make_runner()
    batches = [torch.tensor([chunk]) for chunk in tokens]
    return Prepared(runner, sites_of(model.tensors, runner.parameters), batches, encode, model)


def _generated_once(
    model: MappedModel, runner: LayerRunner, encode: Encode, context: int | None, chunks: int | None
) -> list[list[int]]:
    """A release's importance matrix and its GPTQ take the same text."""
    known, size = GENERATED_CHUNKS.get(), (context or CONTEXT, chunks or DEFAULT_CHUNKS)
    known = {} if known is None else known
    if size not in known:
        known[size] = generate_chunks(model, runner, encode, context, chunks)
    return known[size]
