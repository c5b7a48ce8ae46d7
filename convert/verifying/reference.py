"""What the files are compared with. It is computed once, however many there are."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np
from gguf import PoolingType

from gguf_tools.common.arrays import Floats
from gguf_tools.common.errors import Error
from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import GgufModel
from gguf_tools.container.values import Metadata
from gguf_tools.options import PathLike, Progress
from gguf_tools.planning.plan import Plan
from gguf_tools.runtimes.architectures import architecture_of, hyperparameter
from gguf_tools.runtimes.hadamard import without_folding
from gguf_tools.workers.threads import thread_count
from gguf_tools.writing.write_plan import write_plans

from ..child_process import RuntimeFailure, in_child
from ..mapping.blocks.dense_modules import DENSE_NAMES
from ..mapping.builder import Scores
from ..opening.mapped import MappedModel
from ..text.chunks import read_chunks
from . import llama, recorded
from .contents import contents_of_file, contents_of_source
from .measures import log_softmax
from .structure import ExpectedFile

if TYPE_CHECKING:
    from ..measuring.prepared import Prepared

Output: TypeAlias = Literal["logits", "states", "scores"]  # what a model is run for
# Gives further token sequences to run, by name. It takes the source's keys, and a function that tokenizes texts.
FurtherInputs: TypeAlias = Callable[[Metadata, Output, Callable[[list[str]], list[list[int]]]], dict[str, list[int]]]


class FurtherOutput(NamedTuple):
    """A further input, and the log-probabilities after it, or its states, or its scores."""

    tokens: list[int]
    output: Floats


@dataclass(frozen=True)
class Sample:
    """The text to run, and where."""

    text: PathLike | None
    context: int | None
    chunks: int | None
    device: str
    threads: int | None
    is_run: bool = True  # if not, only the exact checks are made
    further: FurtherInputs | None = None


@dataclass(frozen=True)
class SourceReference:
    """The source's keys, tensors and tokenizer, and what it gives on the text."""

    original: ExpectedFile
    vocabulary_file: Path  # a GGUF file with that metadata
    encode: Callable[[str], list[int]] | None  # the source's own tokenizer; None if that is llama.cpp's
    stop_tokens: set[int]
    chunks: list[list[int]]  # none if the source was not run
    outputs: list[Path]  # a .npy file for each chunk: log-probabilities, or an encoder's states
    model: MappedModel | None = None  # this and the next are None if the source is a GGUF file
    prepared: "Prepared | None" = None
    scores: Floats | None = None  # a classifier's, with a row for each chunk
    further: dict[str, FurtherOutput] = field(default_factory=dict)

    @property
    def output(self) -> Output:
        """What the model is run for."""
        return _output(is_encoder=self.is_encoder, ranks=self.scores is not None)

    @property
    def is_encoder(self) -> bool:
        """Whether the model gives hidden states rather than next tokens."""
        return self.model.source.is_encoder if self.model else _is_encoder(self.original.metadata)


def _output(*, is_encoder: bool, ranks: bool) -> Output:
    return "scores" if ranks else "states" if is_encoder else "logits"


def _with_outputs(inputs: dict[str, list[int]], outputs: Iterable[Floats]) -> dict[str, FurtherOutput]:
    return {name: FurtherOutput(tokens, output) for (name, tokens), output in zip(inputs.items(), outputs, strict=True)}


def _is_encoder(metadata: Metadata) -> bool:
    architecture = architecture_of(metadata)
    if not architecture.is_recorded:
        return hyperparameter(metadata, "attention.causal") is False
    return architecture.is_encoder


def original_of(model: MappedModel) -> ExpectedFile:
    """What a right file of a checkpoint holds."""
    tensors = contents_of_source({name: mapped.source for name, mapped in model.tensors.items()})
    length = model.source.config.get("max_position_embeddings")
    return ExpectedFile(model.metadata, tensors, length if isinstance(length, int) else None, model.feeds)


def from_checkpoint(model: MappedModel, sample: Sample, folder: Path, progress: Progress | None) -> SourceReference:
    """Run a checkpoint in transformers, and keep its outputs in `folder`. Raises `Error` if it cannot be run."""
    from ..measuring.prepared import prepare  # these need torch, and a GGUF source does not
    from ..running.text import source_tokenizer

    vocabulary_file = folder / "vocabulary.gguf"
    write_plans([{vocabulary_file: Plan(without_folding(model.metadata), [])}])
    prepared = None
    if sample.is_run:
        log_step("Running the source in transformers")
        prepared = prepare(model, sample.text, sample.device, sample.context, sample.chunks, sample.threads)
    encode = prepared.encode if prepared else source_tokenizer(model.source.folder, model.metadata)
    reference = SourceReference(original_of(model), vocabulary_file, encode, _stop_tokens(model), [], [], model)
    if prepared is None:
        return reference

    chunks = [batch[0].tolist() for batch in prepared.batches]
    outputs = [folder / f"{index}.npy" for index in range(len(chunks))]
    output = _output(is_encoder=model.source.is_encoder, ranks=bool(model.source.scores))
    inputs = sample.further(model.metadata, output, lambda texts: list(map(encode, texts))) if sample.further else {}
    batches = [*prepared.batches, *(prepared.batches[0].new_tensor([tokens]) for tokens in inputs.values())]
    logits: list[Floats] = []
    results = prepared.runner.outputs_in_pieces(
        batches, progress=progress, scored=lambda rows: logits.append(rows.cpu().numpy())
    )
    values = ((_comparable(piece[0].cpu().numpy(), model) for piece in pieces) for pieces in results)
    for path, chunk, pieces in zip(outputs, chunks, values, strict=False):
        recorded.record(path, len(chunk), pieces)
    further, scores = [recorded.last_of(pieces, is_encoder=model.source.is_encoder) for pieces in values], None
    if model.source.scores:
        scores = _as_llama_cpp_scores(np.concatenate(logits), model.source.scores)
        further, scores = list(scores[len(chunks) :]), scores[: len(chunks)]
    return replace(
        reference,
        chunks=chunks,
        outputs=outputs,
        prepared=prepared,
        scores=scores,
        further=_with_outputs(inputs, further),
    )


def _comparable(values: Floats, model: MappedModel) -> Floats:
    if not np.isfinite(values).all():
        raise Error("The source itself gives NaN or infinity in transformers. Download or export it again.")
    return _through_dense_modules(values, model) if model.source.is_encoder else log_softmax(values)


def _through_dense_modules(states: Floats, model: MappedModel) -> Floats:
    """With no pooling, llama.cpp applies an embedder's Dense modules to the state of each token."""
    for name in DENSE_NAMES:
        if weight := model.tensors.get(f"{name}.weight"):
            states = states @ weight.source.floats(0, weight.source.rows).T
        if bias := model.tensors.get(f"{name}.bias"):
            states = states + bias.source.floats(0, 1)
    return states


def _as_llama_cpp_scores(logits: Floats, scores: Scores) -> Floats:
    if not scores.are_probabilities:
        return logits
    if logits.shape[1] == 1:  # the file scores it against zero
        logits = np.pad(logits, ((0, 0), (0, 1)))
    return np.exp(log_softmax(logits))


def _stop_tokens(model: MappedModel) -> set[int]:
    """Either config may give one id or a list."""
    stops: set[int] = set()
    for config in (model.source.config, model.source.folder.json("generation_config.json")):
        given = config.get("eos_token_id")
        listed = given if isinstance(given, list) else [given]
        stops.update(token for token in listed if isinstance(token, int))
    return stops


def from_gguf(model: GgufModel, sample: Sample, folder: Path) -> SourceReference:
    """Run a GGUF file in llama.cpp, and keep its outputs in `folder`. Raises `Error` if it cannot be run."""
    first_part = model.paths[0]
    reference = SourceReference(ExpectedFile(model.metadata, contents_of_file(model)), first_part, None, set(), [], [])
    if not sample.is_run:
        return reference

    def encode(texts: list[str]) -> list[list[int]]:
        return in_child(partial(llama.tokenize, first_part, texts)).tokens

    log_step("Running the source in llama.cpp")
    try:
        chunks = read_chunks(sample.text, lambda text: encode([text])[0], model.metadata, sample.context, sample.chunks)
        outputs = [folder / f"{index}.npy" for index in range(len(chunks))]
        flash_attention = architecture_of(model.metadata).needs_flash_attention
        run = llama.Run(first_part, chunks, _is_encoder(model.metadata), thread_count(sample.threads), flash_attention)
        in_child(partial(llama.record, run, outputs))
        is_classifier = "cls.output.weight" in model.tensors and _ranks(model.metadata)
        scores = in_child(partial(llama.scores, run)) if is_classifier else None
        output = _output(is_encoder=run.is_encoder, ranks=is_classifier)
        inputs = sample.further(model.metadata, output, encode) if sample.further else {}
        run = replace(run, chunks=list(inputs.values()))
        further = in_child(partial(llama.last_outputs, run, ranks=is_classifier)) if inputs else []
    except RuntimeFailure as failure:
        raise Error(f"llama.cpp cannot run the source {first_part}: {failure}. Check it with gguf-check.") from failure
    return replace(reference, chunks=chunks, outputs=outputs, scores=scores, further=_with_outputs(inputs, further))


def _ranks(metadata: Metadata) -> bool:
    """llama.cpp's converter gives an encoder with a classifier no pooling type."""
    return _is_encoder(metadata) or hyperparameter(metadata, "pooling_type") == PoolingType.RANK
