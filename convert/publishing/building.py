"""Make the files of a release: by converting, or by giving the tensors of an earlier build new metadata."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gguf_tools.checking.gate import gated
from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error
from gguf_tools.common.sizes import size_text
from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import GgufModel, part_path, read_model, whole_path
from gguf_tools.container.reader import read_gguf
from gguf_tools.options import RunOptions
from gguf_tools.options.values import CORPUS, is_generated
from gguf_tools.planning.importance import KEY_PREFIX
from gguf_tools.planning.model_spec import ModelSpec
from gguf_tools.planning.named_types import by_flag
from gguf_tools.planning.output_spec import OutputSpec
from gguf_tools.planning.plan import PlannedModel, kept
from gguf_tools.planning.transformed_spec import transformed_spec
from gguf_tools.runtimes.accepted import NEEDLESS_ACCEPT, described, read_accepted
from gguf_tools.runtimes.backends import Shares
from gguf_tools.runtimes.precision import read_tags
from gguf_tools.runtimes.transform_record import is_transformed, read_record
from gguf_tools.storage.digests import digests_of
from gguf_tools.tensors.from_gguf import sources_of
from gguf_tools.tensors.names import scale_name
from gguf_tools.workers.threads import on_threads
from gguf_tools.writing.report import Report, report_of
from gguf_tools.writing.write_plan import write_plans

from .. import calibrate
from ..opening import open_source
from ..opening.source import OpenedModel
from ..options import CheckpointOptions
from ..pipeline.choosing import choose_types
from ..pipeline.measuring import measure
from ..pipeline.preflight import check_request, rehearse
from ..pipeline.produce import produce
from ..pipeline.request import Request
from ..pipeline.type_choice import TypeChoice
from ..text.chunks import DEFAULT_CHUNKS
from ..text.corpus import own_share
from ..transforms import transform
from . import commands
from .checks import accepted_globs
from .manifest import Build, File, Matrix, sha256_of
from .matmuls import matmuls_of
from .memory import memory_beside_the_weights
from .naming import named_for_its_content
from .record import ReleaseRecord
from .release_file import ReleaseFile
from .settings import Settings

_MOST_BITS = 8.5  # Q8_0, the widest type that a budget picks by default


class Built(NamedTuple):
    """The manifest's entry for a file, under the name that it is to have."""

    build: Build
    parts: list[Path]  # where they are now: in the staging folder, unless an edit has left them as they were


class Builder:
    """Writes the files of one model into the folder's `staging`. Each method raises `Error` if it cannot.

    A `group` is one that `together` gives.
    """

    def __init__(self, record: ReleaseRecord, settings: Settings, warnings: list[Diagnostic]) -> None:
        self._inputs, self._fingerprints, self._builds = record.inputs, record.fingerprints, record.builds
        self._entry, self._staging = record.inputs.recipe.entry, record.folder.staging
        self._settings, self._warnings = settings, warnings
        self._overhead: int | None = None
        self._first = record.files[0]
        self._spec: ModelSpec | None = None
        self._without_fp4: set[str] = set()  # the keys of such files, as far as they were planned
        self.matrix_path = record.folder.path / f"{self._entry.name}-imatrix.gguf"

    @property
    def spec(self) -> ModelSpec:
        """The source's text model, from its headers."""
        if self._spec is None:
            self._spec = open_source(*self._inputs.source_of(self._first), headers_only=True).models()[0].spec
        return self._spec

    def measure_matrix(self) -> Matrix:
        """Write the release's importance matrix."""
        inputs, settings, staged = self._inputs, self._settings, self._staging / self.matrix_path.name
        options, chunks = inputs.recipe.matrix, inputs.recipe.matrix.chunks or DEFAULT_CHUNKS
        # The chunks that GPTQ takes of generated text, so that it is generated once.
        options = options.replace(chunks=own_share(chunks) if is_generated(options.calibrate) else chunks)
        report = calibrate(
            inputs.source,
            staged,
            **vars(inputs.opening),
            text=options.calibrate,
            chunks=options.chunks,
            context=options.context,
            device=settings.device,
            threads=settings.threads,
            progress=settings.layer_progress,
            resume=True,
        )
        self._warnings += filter(None, map(self._for_recipes, report.diagnostics))
        if report.unrouted_experts:
            text = "No token of the calibration text reached some experts. Give more text, of more kinds."
            self._warnings.append(note("unrouted-experts", staged.name, text))
        return Matrix(
            file=File(name=staged.name, size_bytes=staged.stat().st_size, sha256=sha256_of(staged)),
            fingerprint=self._fingerprints.matrix,
            command=commands.for_the_matrix(inputs, staged.name, options),
            text=Path(options.calibrate or "").name,
            tokens=report.tokens,
        )

    def plan(self, group: Sequence[ReleaseFile]) -> list[Build]:
        """Make every check that needs no weight read, and write nothing. The builds have no digests."""
        files = list(map(self._completed, group))
        request = self._request(files, dry_run=True)
        if any(file.uses_matrix for file in files):  # it may be yet to measure, and GPTQ on its text covers as much
            text = request.calibration.calibrate or self._inputs.recipe.matrix.calibrate
            request.calibration = request.calibration.replace(calibrate=text)
            request.outputs = [_without_matrix(file) if file.uses_matrix else file for file in files]
        check_request(request)
        source = open_source(request.location, request.reading, headers_only=True)
        models = source.models()
        plans = rehearse(source, models, request)
        if any(file.key == self._first.key for file in group):
            self._spec = models[0].spec
        if text := request.calibration.calibrate:  # so that a text or a model that cannot be run shows now
            sample = request.calibration.replace(calibrate=CORPUS if is_generated(text) else text)
            with measure(source, models[0], replace(request, outputs=[OutputSpec()], calibration=sample), None):
                pass
        reports = [report_of(planned, self._inputs.source, dry_run=True, seconds=0) for planned in plans]
        for file, report in zip(files, reports, strict=True):
            self._check_a4_applies(file, report)
            if not file.types.budgets_fp4 and all(tensor.prec_a4 is None for tensor in report.tensors):
                self._without_fp4.add(file.key)
        return [self._build_of(file, _as_if_spent(file, report)) for file, report in zip(files, reports, strict=True)]

    def plan_apart(self, group: Sequence[ReleaseFile]) -> None:
        """Make the checks again, for some files of a group that was planned."""
        self.plan(self._untagged(group))

    def _untagged(self, files: Sequence[ReleaseFile]) -> list[ReleaseFile]:
        """The model's `prec_a4` is meant for its FP4 files, which may be in another round."""
        return [replace(it, keys=it.keys.replace(prec_a4={})) if it.key in self._without_fp4 else it for it in files]

    def _check_a4_applies(self, file: ReleaseFile, report: Report) -> None:
        """The model's keys pass by a file that asks for no FP4, but that may keep the source's."""
        is_asked = self._entry.a4_share is not None or self._entry.a4_max_kld is not None
        has_fp4 = any(tensor.prec_a4 is not None for tensor in report.tensors)
        if is_asked and has_fp4 and file.role == "model" and not (file.types.picks_a4 or file.types.has_budget):
            raise Error(
                f"{file.key} has FP4 weights too, but the model's a4_share and a4_max_kld are for the types that ask "
                "for FP4. Set them in the table of each type that is to have them."
            )

    def build(self, group: Sequence[ReleaseFile]) -> list[Built]:
        """Convert."""
        files, built = list(map(self._completed, group)), []
        for file, report in zip(files, produce(self._request(self._untagged(files))), strict=True):
            if report.tensor_type_file:  # the file itself has them, for --types-from
                Path(report.tensor_type_file).unlink()
            parts = list(map(Path, report.files))
            built.append(Built(self._build_of(file, report, parts), parts))
        return built

    def edit(self, group: Sequence[ReleaseFile], earlier: Mapping[str, Path]) -> Iterator[tuple[Built, set[str]]]:
        """Give the tensors of each earlier build the keys that a new one would have, and say which keys changed.

        A file is passed over if a new one would have other tensors after all.
        """
        files, olds = list(map(self._completed, group)), [read_model(earlier[file.key]) for file in group]
        request = self._request(files, dry_run=True)
        source = open_source(request.location, request.reading, headers_only=True)
        model = transform(source.models()[0], request.reading)
        for number, (file, old) in enumerate(zip(files, olds, strict=True)):
            if file.types.has_budget:  # it is not spent again
                picked = {name: by_flag(it.type, "--types-from") for name, it in old.tensors.items()}
                files[number] = replace(file, assigned={it: picked[it] for it in picked.keys() & model.spec.weights})
            if any(it.fp4 for it in self._builds.values()) and not any(it.type.is_fp4 for it in old.tensors.values()):
                self._without_fp4.add(file.key)
        request = replace(request, outputs=self._untagged(files))
        choices = choose_types(source, [_transformed_as(old, model) for old in olds], request, None)
        for file, old, choice in zip(files, olds, choices, strict=True):
            new_plan = (_measured_as(old, choice) if file.measures_tags else choice).plan()
            planned = gated(new_plan, choice.model.spec.metadata, source.gguf)
            new_tensors = {tensor.name: (tensor.type, tensor.source.shape) for tensor in planned.plan.tensors}
            if new_tensors == {name: (tensor.type, tensor.shape) for name, tensor in old.tensors.items()}:
                new = planned.plan.metadata
                changed = {key for key in (*new, *old.metadata) if new.get(key) != old.metadata.get(key)}
                yield self._rewritten(file, planned, old), changed

    def _rewritten(self, file: ReleaseFile, planned: PlannedModel, old: GgufModel) -> Built:
        name, stored = old.paths[0].name, sources_of(*old.parts)
        log_step("Editing the metadata of %s", name)
        # A part with the same name and header has the same bytes, and may be hundreds of gigabytes.
        same = {(part.file.path.name, part.header.encode()): part.file.path for part in old.parts}
        places = [same.get((path.name, part.encoded_header), path) for path, part in planned.parts.items()]
        to_write = {
            path: replace(part, tensors=[kept(tensor.name, stored[tensor.name]) for tensor in part.tensors])
            for path, part in planned.parts.items()
            if path in places
        }
        if to_write:
            write_plans([to_write], on_threads(self._settings.threads), self._settings.progress)
        report = report_of(planned, self._inputs.source, dry_run=False, seconds=0)
        if not file.memory and (excess := report.size_bytes - (file.types.target_size or report.size_bytes)) > 0:
            text = f"New metadata takes {name} {size_text(excess)} over its size. Lower that to encode anew."
            report.diagnostics.append(note("over-budget", name, text))
        return Built(self._build_of(file, report, places), places)

    def _request(self, files: Sequence[ReleaseFile], *, dry_run: bool = False) -> Request:
        settings, first = self._settings, files[0]
        calibration = first.calibration.replace(device=settings.device, layer_progress=settings.layer_progress)
        scheduler = None if dry_run or calibration.calibrate or first.adapter else settings.scheduler
        run = RunOptions(threads=settings.threads, progress=settings.progress, scheduler=scheduler, dry_run=dry_run)
        return Request(*self._inputs.source_of(first), files, calibration, run.replace(resume=True, overwrite=True))

    def _completed(self, file: ReleaseFile) -> ReleaseFile:
        """With what only the run knows: its place, the matrix, the source's local paths, and the room in memory."""
        types = file.types.replace(imatrix=self.matrix_path) if file.uses_matrix else file.types
        if file.memory:
            if (beside := self._bytes_beside_the_weights(file)) >= file.memory:
                raise Error(
                    f"{size_text(file.memory)} leave no room for weights: the cache and the runtime take "
                    f"{size_text(beside)}. Give more memory, or a shorter context_length."
                )
            types = types.replace(target_size=file.memory - beside)
        # A matrix's own keys take the place of the source's.
        with_paths = [it for it in self._inputs.keys_with_paths if not (types.imatrix and it.startswith(KEY_PREFIX))]
        keys = file.keys.replace(remove_metadata=(*file.keys.remove_metadata, *with_paths))
        return replace(file, path=self._staging / f"{file.stem}{file.label or '{FTYPE}'}.gguf", types=types, keys=keys)

    def _bytes_beside_the_weights(self, file: ReleaseFile) -> int:
        if self._overhead is None:
            location, reading = self._inputs.source_of(file)
            if isinstance(reading, CheckpointOptions):  # an MTP head has a cache too, if it is a file of its own
                reading = reading.replace(layout=reading.layout.replace(no_mtp=False))
            spec = open_source(location, reading, headers_only=True).models()[0].spec
            self._overhead = memory_beside_the_weights(spec.metadata, spec.defaults).at(self._entry.context_length)
        return self._overhead + sum(self._builds[f"mmproj:{kind}"].size_bytes for kind in self._entry.mmproj[:1])

    def _build_of(self, file: ReleaseFile, report: Report, parts: Sequence[Path] = ()) -> Build:
        """The entry for a file that was written in these `parts`, or only planned."""
        record, fp4 = None, None
        matmuls: Shares = {}
        if parts:
            metadata = read_gguf(parts[0]).header.metadata
            differences, record = read_accepted(metadata), read_record(metadata)
            if not file.adapter:
                matmuls, fp4 = matmuls_of(file, report, metadata, self._inputs)
            contents = [(part.stat().st_size, digest) for part, digest in digests_of(parts).items()]
        else:
            differences, (share, rest) = described(report.diagnostics), divmod(report.size_bytes, len(report.files))
            contents = [(share + (number < rest), "") for number in range(len(report.files))]
        report = named_for_its_content(file, report)
        self._warnings += filter(None, map(self._for_recipes, report.diagnostics))
        names = [Path(path).name for path in report.files]
        by_matrix = "importance matrix" if file.types.imatrix else None
        return Build(
            type=file.key,
            role=file.role,
            label=whole_path(Path(names[0])).stem.removeprefix(file.stem),
            fingerprint=self._fingerprints.whole[file.key],
            weights_fingerprint=self._fingerprints.weights[file.key],
            source_fingerprint=self._fingerprints.source,
            command=commands.for_a_file(self._inputs, file, report, differences),
            calibration="error feedback" if file.calibration.calibrate else by_matrix,
            uses_corpus=file.uses_corpus,
            transforms=record.steps if record else [],
            accepted=list(accepted_globs(file, self._inputs)),
            differences=differences,
            files=[
                File(name=name, size_bytes=size, sha256=it) for name, (size, it) in zip(names, contents, strict=True)
            ],
            bits_per_weight=round(report.bits_per_weight, 3),
            runtime_requirements=report.runtime_requirements,
            matmuls=matmuls,
            fp4=fp4,
        )

    def _for_recipes(self, warning: Diagnostic) -> Diagnostic | None:
        """A conversion's warning as it applies to a release, if it does."""
        if warning.code == "towers-left-out":
            text = f"The text model's files go without {warning.subject}. For a projector, add `mmproj = true`."
            return None if self._entry.mmproj else note(warning.code, warning.subject, text)
        # `accept` serves all files and gguf-verify. And the keys of a source's matrix go anyway if weights are encoded.
        # A release has no budget's map, so it does not miss one.
        is_moot = warning.code in (NEEDLESS_ACCEPT, "no-map") or warning.subject in self._inputs.keys_with_paths
        return None if is_moot else warning


def _transformed_as(old: GgufModel, model: OpenedModel) -> OpenedModel:
    """The model with the transform that an earlier build records, unless its source had that already."""
    record = None if is_transformed(model.spec.metadata) else read_record(old.metadata)
    return replace(model, spec=transformed_spec(model.spec, record)) if record else model


def _measured_as(old: GgufModel, choice: TypeChoice) -> TypeChoice:
    """The choice with the tags and the input scales of an earlier build, since an edit does not run the model."""
    stored = sources_of(*old.parts)
    tensors = {
        name: replace(tensor, input_scales=stored.get(scale_name(name, ".input_scale")))
        for name, tensor in choice.tensors.items()
    }
    return replace(choice, tensors=tensors, tags=read_tags(old.metadata))


def _without_matrix(file: ReleaseFile) -> ReleaseFile:
    return replace(file, types=file.types.replace(imatrix=None, include_weights=(), exclude_weights=()))


def _as_if_spent(file: ReleaseFile, report: Report) -> Report:
    """The plan of a budget has no types picked yet, so its size and its parts are estimates."""
    if not file.types.has_budget:
        return report
    most_bits = max([_MOST_BITS, *(8 * kind.size / kind.block for kind in file.types.budget_types)])
    size, files = min(file.types.budget_bytes(report.parameters), int(most_bits * report.parameters / 8)), report.files
    if (limit := file.splitting.split_max_size) and not file.splitting.replace(split_max_size=None).splits:
        whole, count = whole_path(Path(report.output)), math.ceil(size / limit)
        files = [str(part_path(whole, index, count) if count > 1 else whole) for index in range(count)]
    return report.model_copy(update={"size_bytes": size, "output": files[0], "files": files, "diagnostics": []})
