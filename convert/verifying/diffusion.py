"""Verify the files of a diffusion model: their tensors, and then one denoising step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.common.diagnostics import note
from gguf_tools.common.errors import Error
from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import GgufModel
from gguf_tools.runtimes.architectures import architecture_name
from gguf_tools.runtimes.diffusion import CHECKPOINT_PREFIX, READ_BY_ALL, is_diffusion_model

from ..checkpoint.components import is_diffusion_source
from ..checkpoint.folder import Folder
from ..diffusion import all_networks
from ..opening.diffusion_model import map_network
from ..reports import FileVerdict
from .contents import contents_of_file, contents_of_source
from .structure import ExpectedFile, compare_structure
from .verdicts import Demands, Evidence, verdict_on

# The output's relative error may be the first, plus the second times that of the weights. The floor is for sources
# that diffusers runs in BF16. A weight's error reaches the output about once, so a wrong model is far beyond this.
_FLOOR, _PER_WEIGHT_ERROR = 0.02, 4


@dataclass(frozen=True)
class _Reference:
    original: ExpectedFile
    run: Callable[[Path], Floats] | None = None  # a file, in diffusers
    expected: Floats | None = None


def is_diffusion(source: Folder | GgufModel) -> bool:
    """Whether the source is a diffusion model."""
    return is_diffusion_model(source.metadata) if isinstance(source, GgufModel) else is_diffusion_source(source)


def verify_diffusion_files(source: Folder | GgufModel, paths: Sequence[Path], demands: Demands) -> list[FileVerdict]:
    """A verdict on each file. Raises `Error` if the source cannot be run."""
    examine = partial(_examine, _reference_of(source, runs=not demands.exact_only), demands)
    return [verdict_on(path, examine, demands) for path in paths]


def _reference_of(source: Folder | GgufModel, *, runs: bool) -> _Reference:
    if isinstance(source, GgufModel):
        network = next((it for it in all_networks() if it.architecture == architecture_name(source.metadata)), None)
        original = ExpectedFile(source.metadata, contents_of_file(source))
    else:
        mapped = map_network(source)
        network = mapped.network
        tensors = {network.prefix + name: tensor for name, tensor in mapped.tensors.items()}
        original = ExpectedFile(mapped.keys, contents_of_source(tensors))
    if not (runs and network and network.step):
        return _Reference(original)

    from .denoising import denoised  # it says so if diffusers is missing

    shapes = {name.removeprefix(CHECKPOINT_PREFIX): it.source.shape for name, it in original.tensors.items()}
    log_step("Running one denoising step of the source")
    try:
        run = partial(denoised, network, network.settings(shapes))
        expected = run(source.paths[0] if isinstance(source, GgufModel) else mapped.as_stored)
    except Error:
        raise
    except Exception as error:
        raise Error(f"diffusers cannot run the source ({error!r:.300}). Compare it with --exact-only.") from error
    return _Reference(original, run, expected)


def _examine(reference: _Reference, demands: Demands, model: GgufModel) -> Evidence:
    findings = compare_structure(model, reference.original, demands.threads)
    is_readable = all(tensor.type in READ_BY_ALL for tensor in model.tensors.values())
    if reference.run is None or reference.expected is None or not is_readable:
        text = "diffusers runs no such file, so only its tensors were compared with the source's."
        return Evidence(findings.differences, warnings=[note("not-run", "diffusers", text)] * (not demands.exact_only))
    log_step("Running one denoising step of %s", model.paths[0])
    try:
        found = reference.run(model.paths[0])
    except Exception as error:
        outcome = f"diffusers cannot run it: {error!r:.300}"
        return Evidence(findings.differences, outcome=outcome, measures={"could_not_run": True})
    error_size = float(np.linalg.norm(found - reference.expected) / np.linalg.norm(reference.expected))
    if not math.isfinite(error_size):
        return Evidence(findings.differences, outcome="diffusers gives NaN or infinity.")
    usual = _FLOOR + _PER_WEIGHT_ERROR * math.sqrt(findings.squared_error)
    limit = usual if demands.max_kld is None else math.sqrt(demands.max_kld)
    too_far = f"A denoising step has a relative error of {error_size:.3g}, over {limit:.3g}."
    outcome_of_step = too_far if error_size > limit else None
    return Evidence(findings.differences, outcome=outcome_of_step, measures={"denoising_error": error_size})
