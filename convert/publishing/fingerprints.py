"""The digests by which a manifest tells whether a file is current, needs new metadata, or must be built again."""

from collections.abc import Iterable, Sequence

from gguf_tools.options.declaration import Options
from gguf_tools.options.values import as_file
from gguf_tools.writing.fingerprint import fingerprint_of

from ..options import CheckpointOptions
from .inputs import PinnedInputs
from .release_file import ReleaseFile


class ReleaseFingerprints:
    """`whole` and `weights` go by the files' keys. None depends on the machine, so a fresh runner finds the same."""

    def __init__(self, inputs: PinnedInputs, files: Sequence[ReleaseFile]) -> None:
        self._inputs = inputs
        # Of all that gguf-verify compares a file with.
        self.source = self._digest(inputs.behaviour_revision, [], targets=list(inputs.targets.values()))
        matrix = inputs.recipe.matrix
        text = as_file(matrix.calibrate)
        is_plain = text is not None and text.suffix.lower() not in (".jsonl", ".ndjson")
        self.matrix = self._digest(self._revision(reads_templates=not is_plain), [matrix])
        self.whole = {file.key: self._of_file(file, weights_only=False) for file in files}
        self.weights = {file.key: self._of_file(file, weights_only=not file.adapter) for file in files}

    def _of_file(self, file: ReleaseFile, *, weights_only: bool) -> str:
        """An adapter's file is too small to be worth editing, so all counts for its weights."""
        inputs, entry, reading = self._inputs, self._inputs.recipe.entry, file.reading
        if isinstance(reading, CheckpointOptions) and (target := reading.layout.target_model_dir):
            reading = reading.replace(layout=reading.layout.replace(target_model_dir=inputs.targets[str(target)]))
        reads_templates = file.uses_corpus or file.calibration.calibrate is not None
        return self._digest(
            self._revision(reads_templates=reads_templates) if weights_only else repr(inputs.origin.model_dump()),
            [reading, file.calibration],
            [file],
            weights_only=weights_only,
            label=file.label,
            tags=file.measures_tags and dict(file.keys.prec_a4),  # an edit cannot tell what these have overruled
            matrix=file.uses_matrix and self.matrix,
            memory=file.memory and [entry.context_length, entry.mmproj[:1]],
            adapter=file.adapter and inputs.adapters[file.adapter].origin.revision,
            accept=None if weights_only else file.accept,
        )

    def _revision(self, *, reads_templates: bool) -> str:
        """Calibration on chats, on the corpus or on the model's own text reads its templates too."""
        return self._inputs.behaviour_revision if reads_templates else self._inputs.weights_revision

    def _digest(
        self,
        revision: str,
        groups: Iterable[Options],
        files: Sequence[ReleaseFile] = (),
        *,
        weights_only: bool = True,
        **others: object,
    ) -> str:
        inputs = self._inputs
        others |= {"name": inputs.recipe.entry.name, "base": inputs.base and inputs.base.model_dump()}
        versions = {"revision": revision} | {name: repr(value) for name, value in others.items() if value}
        return fingerprint_of(versions, [inputs.opening, *groups], files, weights_only=weights_only).digest
