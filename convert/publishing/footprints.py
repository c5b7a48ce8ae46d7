"""Reckon what each step of a release takes of the output folder's disk. All figures are in bytes."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from pathlib import Path

import huggingface_hub as hub
from gguf import Keys

from gguf_tools.common.errors import Error
from gguf_tools.container.values import value_at
from gguf_tools.planning.model_spec import ModelSpec
from gguf_tools.runtimes.installed import programs_in
from gguf_tools.storage.targets import existing_folder
from gguf_tools.tensors.names import is_embedding

from ..checkpoint.folder import Folder
from ..checkpoint.hub.cache import cached_path
from ..checkpoint.hub.errors import explained
from ..checkpoint.hub.retries import retried
from ..checkpoint.inventory import weight_file_names
from ..text.chunks import chunk_length
from .about import use_of
from .building import Builder
from .record import ReleaseRecord
from .release_file import ReleaseFile, together
from .rounds import Footprint
from .settings import Settings

_OLLAMA_COPY = 1.1  # the room that gguf-verify wants for Ollama's copy of the files, over their size
_VERIFIED_CHUNKS = 8  # gguf-verify keeps the source's log-probabilities of so many, as floats
# The most that the Fisher's scratch file takes: samples for each input of a matmul, and a band for each query or key.
_FISHER_BY_INPUT, _FISHER_BY_QUERY = 1300, 2048


def footprints_of(
    files: Sequence[ReleaseFile], record: ReleaseRecord, builder: Builder, settings: Settings, *, verifies: bool
) -> Iterator[Footprint]:
    """One for each of the files that are to be built, edited or checked. `verifies` says whether gguf-verify runs."""
    folder, builds = record.folder, record.builds
    is_run = verifies and record.inputs.recipe.entry.verify == "full"
    reference = _reference_size(builder.spec) if is_run and _shares_the_disk(tempfile.gettempdir(), folder.path) else 0
    runtimes = [program.stem for program in programs_in(settings.runtimes)] if is_run else []
    side_files = sum(builds[file.key].size_bytes for file in files if file.role != "model")
    new = [file for file in files if not builds[file.key].files[0].sha256]
    batches = {file.key: number for number, group in enumerate(together(new), 1) for file in group}
    for file in files:
        build, is_new = builds[file.key], file.key in batches
        is_here = not is_new and folder.holds(build.files)
        is_copied = "ollama" in runtimes and file.role == "model" and not build.is_rotated
        # A side file with no text model beside it is checked with a fresh one.
        needs_a_model = (verifies and file.role == "lora") or (runtimes and file.role != "model")
        if is_new:
            shared = _fisher_size(builder.spec) if file.calibration.calibrate or file.types.runs_the_model else 0
        else:  # the first part has the metadata
            shared = build.files[0].size_bytes if file.key in record.editable else 0
        yield Footprint(
            key=file.key,
            role=file.role,
            size=build.size_bytes,
            batch=batches.get(file.key, 0),
            on_disk=build.size_bytes if is_here else 0,
            replaced=0 if is_here else folder.size_of_all(folder.earlier_files(build.files)),
            scratch=build.size_bytes if is_new and file.calibration.calibrate else 0,
            shared_scratch=shared,
            to_check=reference + (int(_OLLAMA_COPY * (build.size_bytes + side_files)) if is_copied else 0),
            to_check_alone=sum(it.size for it in builder.spec.tensors) if needs_a_model else 0,
            is_begun=is_here or folder.has_saved_work(build.files),
        )


def matrix_size(record: ReleaseRecord, builder: Builder, files: Sequence[ReleaseFile]) -> int:
    """What the importance matrix adds for these files. It stays on disk from the first round to the last."""
    if not record.matrix:  # a float for each input of each matmul, and as much scratch
        shapes = [shape for _, shape in _matmuls(builder.spec)] if record.wants_matrix else []
        return sum(8 * prod(shape) // shape[-2] for shape in shapes)
    is_fetched = any(file.uses_matrix for file in files) and not record.folder.holds([record.matrix.file])
    return record.matrix.file.size_bytes if is_fetched else 0


def download_size(record: ReleaseRecord) -> int:
    """What the source's weights add to the Hub's cache, if that is on the same disk."""
    inputs = record.inputs
    if (
        inputs.opening.remote
        or not inputs.folder
        or not _shares_the_disk(hub.constants.HF_HUB_CACHE, record.folder.path)
    ):
        return 0
    return sum(_uncached_size(side, side.commit) for side in inputs.folder.sides if side.commit)


def _uncached_size(folder: Folder, commit: str) -> int:
    with contextlib.suppress(Error), explained(folder.label, commit):  # an adapter's folder holds no model
        if lacking := [name for name in weight_file_names(folder) if not cached_path(folder.label, commit, name)]:
            info = retried(partial(hub.model_info, folder.label, revision=commit, files_metadata=True), attempts=3)
            return sum(file.size or 0 for file in info.siblings or [] if file.rfilename in lacking)
    return 0


def _shares_the_disk(one: str, other: Path) -> bool:
    return len({existing_folder(Path(folder, "file")).stat().st_dev for folder in (one, other)}) == 1


def _matmuls(spec: ModelSpec) -> list[tuple[str, tuple[int, ...]]]:
    return [(it.name, it.source.shape) for it in spec.tensors if len(it.source.shape) > 1 and not is_embedding(it.name)]


def _fisher_size(spec: ModelSpec) -> int:
    queries = sum(shape[-2] for name, shape in _matmuls(spec) if ".attn_q" in name or ".attn_k" in name)
    return _FISHER_BY_INPUT * sum(shape[-1] for _, shape in _matmuls(spec)) + _FISHER_BY_QUERY * queries


def _reference_size(spec: ModelSpec) -> int:
    """An encoder's outputs are small."""
    tokens = value_at(spec.metadata, Keys.Tokenizer.LIST) if use_of(spec.metadata) in ("chat", "completion") else None
    return 4 * _VERIFIED_CHUNKS * chunk_length(spec.metadata, None) * len(tokens or ())
