"""What the 4-bit activations of Blackwell GPUs cost a file, against the 8-bit ones of all else."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error, some
from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import GgufModel, whole_path
from gguf_tools.runtimes.matmul_work import a4_share, work_of
from gguf_tools.runtimes.precision import read_tags
from gguf_tools.storage.outputs import write_text_beside
from gguf_tools.storage.scratch import Scratch

from ..measuring.fisher import Fisher, require_gradients
from ..quantizing.activation_precision import DEFAULT_SHARE, harms_of, within_share
from ..reports import ActivationHarm, ActivationStudy
from .file_run import FileRun, file_run
from .reference import SourceReference
from .simulation import divergence_under


def study(
    file: GgufModel, reference: SourceReference, warnings: list[Diagnostic], *, suggest_tags: bool
) -> ActivationStudy | None:
    """Simulate a file as W4A8, as tagged and as W4A4. Suggested tags are simulated too, and written beside it.

    Gives None, and adds a warning, if there is nothing to simulate. Raises `Error` if tags are asked for an encoder.
    """
    source, types = reference.prepared, {name: tensor.type for name, tensor in file.tensors.items()}

    if not any(kind.is_fp4 for kind in types.values()):
        warnings.append(_unsimulated("The file has no FP4 weights"))
        return None
    if source and suggest_tags:
        require_gradients(source)
    if source is None or reference.is_encoder:
        warnings.append(_unsimulated("The source is no checkpoint of a model that predicts tokens"))
        return None
    try:
        tags, run = read_tags(file.metadata), file_run(file, source)
    except Error:  # the file fails for that
        warnings.append(_unsimulated("The file's tags or its recorded transform are faulty"))
        return None
    if not (fp4 := run.fp4):
        warnings.append(_unsimulated("The file has no FP4 weights that transformers multiplies by"))
        return None

    work = work_of(file.metadata, {name: tensor.shape for name, tensor in file.tensors.items()})
    warnings += _gaps(run, [name for name in work if types[name].is_fp4 and name not in run.matmuls])
    divergence = _simulation(run, reference)
    found = ActivationStudy(
        w4a8_kld=divergence(frozenset()),
        tagged_kld=divergence(frozenset(name for name in fp4 if tags.get(name, True))),
        w4a4_kld=divergence(frozenset(fp4)),
        a4_share=a4_share(work, types, tags),
        fp4_share=a4_share(work, types, {}),
    )
    if not suggest_tags:
        return found

    harms = _harms(run, reference)
    chosen, all_work = within_share(harms, work, DEFAULT_SHARE), max(sum(work.values()), 1)
    tensors = [
        ActivationHarm(
            name=name,
            kld=harms[name],
            prec_a4=name in chosen,
            tagged_a4=tags.get(name, True),
            share=work.get(name, 0) / all_work,
        )
        for name in sorted(harms, key=harms.__getitem__, reverse=True)
    ]
    lines = "".join(f"{tensor.name}={str(tensor.prec_a4).lower()}\n" for tensor in tensors)
    suggestion = {
        "suggested_kld": divergence(frozenset(chosen)),
        "suggested_share": a4_share(work, types, tags | {name: name in chosen for name in fp4}),
        "tags_file": str(write_text_beside(whole_path(Path(file.paths[0])).with_suffix(".prec-a4.txt"), lines)),
        "tensors": tensors,
    }
    return found.model_copy(update=suggestion)


def _simulation(run: FileRun, reference: SourceReference) -> Callable[[frozenset[str]], float]:
    """The divergence from the source with these weights as W4A4. Equal taggings are run once."""

    @cache
    def divergence(w4a4: frozenset[str]) -> float:
        log_step("Simulating the file with 4-bit activations in %d weights", len(w4a4))
        return divergence_under(run.rounding(w4a4), reference, run.runner)

    return divergence


def _harms(run: FileRun, reference: SourceReference) -> Mapping[str, float]:
    assert reference.prepared
    with Scratch(reference.outputs[0].parent) as scratch:
        fisher = Fisher(reference.prepared, scratch)
        fisher.measure()
        return harms_of(fisher, {name: run.matmuls[name] for name in run.fp4})


def _unsimulated(cause: str) -> Diagnostic:
    return note("no-effect", "--activations", f"{cause}, so nothing is simulated.")


def _gaps(run: FileRun, unrounded: list[str]) -> list[Diagnostic]:
    gaps = (
        (unrounded, "transformers has no matmul for {}, so their activations are not rounded"),
        (run.stand_ins, "The source's values stand in for {}"),
    )
    return [
        note("no-effect", names[0], f"{text.format(some(names, 3))}. The simulated divergences leave that error out.")
        for names, text in gaps
        if names
    ]
