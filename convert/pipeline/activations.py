"""Decide which FP4 weights may use 4-bit activations, and which weights get an input scale from calibration."""

from collections.abc import Sequence
from dataclasses import replace

from gguf_tools.common.diagnostics import note
from gguf_tools.common.errors import Error
from gguf_tools.container import types
from gguf_tools.planning.plan import PlannedTensor
from gguf_tools.runtimes.matmul_work import work_of
from gguf_tools.storage.scratch import Scratch
from gguf_tools.tensors.names import is_refused_scale, scale_name
from gguf_tools.tensors.sources import constant

from .measuring import Statistics
from .type_choice import TypeChoice


def check_has_fp4(choices: Sequence[TypeChoice]) -> None:
    """Raise `Error` if `--a4-share` or `--a4-max-kld` is given, and no file that it is meant for has an FP4 weight."""
    picking = [it for it in choices if it.output.types.picks_a4]
    served = [it.output.types for it in picking if it.has_fp4 or it.output.types.budgets_fp4]
    if any(it.output.types not in served for it in picking):
        raise Error(
            "--a4-share and --a4-max-kld are for FP4 weights, and this file would have none. Ask for nvfp4 or mxfp4, "
            "or leave them out."
        )


def with_activations(choices: list[TypeChoice], statistics: Statistics | None, *, dry_run: bool) -> list[TypeChoice]:
    """The choices with their tags. Raises `Error` if an option asks to rank the weights of an encoder."""
    if statistics is None:
        return choices
    return [
        _tagged(_with_input_scales(it, statistics), statistics, dry_run) if it.has_fp4 and not it.model.side else it
        for it in choices
    ]


def _with_input_scales(choice: TypeChoice, statistics: Statistics) -> TypeChoice:
    """Ones stand in until GPTQ has run the text. llama.cpp loads an input scale only beside a global scale."""
    covered = statistics.prepared_for(choice.model).sites if choice.uses_gptq else {}

    def scaled(tensor: PlannedTensor) -> PlannedTensor:
        is_loaded = tensor.divisors and not is_refused_scale(scale_name(tensor.name, ".input_scale"))
        if tensor.type != types.NVFP4 or not is_loaded or tensor.name not in covered:
            return tensor
        return replace(tensor, input_scales=constant(tensor.name, [1] * tensor.source.matrices))

    return replace(choice, tensors={name: scaled(tensor) for name, tensor in choice.tensors.items()})


def _tagged(choice: TypeChoice, statistics: Statistics, dry_run: bool) -> TypeChoice:
    from ..measuring.added_divergence import AddedDivergence
    from ..quantizing.activation_precision import DEFAULT_SHARE, harms_of, within_divergence, within_share
    from ..running.activation_rounding import Matmul

    spec, options, prepared = choice.model.spec, choice.output.types, statistics.prepared_for(choice.model)
    tensors = spec.defaults | choice.tensors
    work = work_of(spec.metadata, {name: tensor.source.shape for name, tensor in tensors.items()})
    fp4 = {name: tensor for name, tensor in tensors.items() if tensor.type.is_fp4}
    share = 1.0 if options.a4_share is None else options.a4_share
    if not options.picks_a4:  # a producer's weights keep its tags
        if not choice.uses_gptq or prepared.runner.is_encoder:
            return choice
        fp4 = {name: tensor for name, tensor in fp4.items() if not tensor.copied}
        work, share = {name: each for name, each in work.items() if name in fp4}, DEFAULT_SHARE
    matmuls = {
        name: Matmul(site, fp4[name].type, spec.weights[name].transform if name in spec.weights else None)
        for name, site in prepared.sites.items()
        if name in fp4 and name in work and site.is_multiplied
    }

    chosen = set(matmuls) if share else set()
    if chosen and (options.a4_max_kld is not None or sum(work[name] for name in chosen) > share * sum(work.values())):
        if dry_run and not options.runs_the_model:
            text = f"Up to {share:.0%} of the FP4 work will be W4A4. A dry run ranks the weights only with --a4-share."
            warned = spec.with_warnings([note("a4-not-picked", "--a4-share", text)])
            return replace(choice, model=replace(choice.model, spec=warned))
        if prepared.runner.is_encoder:
            raise Error("An encoder's weights cannot be ranked for W4A4. Give --a4-share 0 or 1, or use --prec-a4.")
        harms = harms_of(statistics.fisher, matmuls)
        chosen = within_share(harms, work, share)
        if options.a4_max_kld is not None:
            with Scratch(statistics.workspace.near) as scratch:
                measured = AddedDivergence(prepared, matmuls, scratch).of
                chosen = within_divergence({name: harms[name] for name in chosen}, work, options.a4_max_kld, measured)
    return replace(choice, tags={name: name in chosen for name in fp4})
