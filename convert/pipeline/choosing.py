"""Choose the type of each weight in each output: by a plain type, a mix or a budget."""

from collections.abc import Container, Sequence
from dataclasses import replace

from gguf_tools.common.diagnostics import note
from gguf_tools.options import TypeOptions
from gguf_tools.planning import choose_types as rules
from gguf_tools.planning.global_scales import with_global_scales
from gguf_tools.planning.importance import Importance, read_importance
from gguf_tools.planning.importance_basis import transforms_since
from gguf_tools.planning.low_bits import refuse_without_importance, with_safer_types
from gguf_tools.planning.model_spec import ModelSpec
from gguf_tools.planning.output_spec import OutputSpec
from gguf_tools.workers.threads import Runner

from ..opening.source import ModelSource, OpenedModel
from .layer_maps import with_layer_maps
from .measuring import Statistics
from .request import Request
from .type_choice import TypeChoice


def choose_types(
    source: ModelSource, models: Sequence[OpenedModel], request: Request, statistics: Statistics | None
) -> list[TypeChoice]:
    """A choice for each output, and then for each side file. Raises `Error` if the options cannot apply.

    `models` has a model for each output, or one for all, and then those of the side files. With no `statistics`, a
    budget picks nothing yet, and GPTQ is taken to cover every weight.
    """
    main, side_models = [it for it in models if not it.side], [it for it in models if it.side]
    request = with_layer_maps(source, main[0], request)  # for the callers that only plan
    uses_gptq = request.calibration.calibrate is not None
    matrices: dict[object, Importance | None] = {}  # outputs with the same model and matrix share its jobs
    choices = []
    for model, output in zip(main * len(request.outputs) if len(main) == 1 else main, request.outputs, strict=True):
        types = output.types
        key = id(model), types.imatrix, types.include_weights, types.exclude_weights
        if key not in matrices:
            matrices[key] = _matrix_for(model.spec, types)
        if statistics and source.gguf:
            model = replace(model, spec=model.spec.with_warnings(statistics.prepared.model.warnings))
        own, importance = model, matrices[key]
        if output.types.has_budget:
            own = replace(model, spec=_with_embeddings(model.spec)) if source.gguf else model
            if statistics:
                from .budgeting import within_budget

                output = within_budget(_chosen(own, output, importance, uses_gptq), statistics)
        covered = statistics.prepared_for(model).sites if statistics and uses_gptq else None
        choices.append(_chosen(own, output, importance, uses_gptq, covered))
    choices = with_scales(_with_tags_where_they_apply(choices), None)
    for side in side_models:
        assert side.side
        outputs = [OutputSpec(request.outputs[0].path, target) for target in side.side.targets]
        choices += with_scales([_chosen(side, output, None, False) for output in outputs], None)
    return choices


def _matrix_for(spec: ModelSpec, options: TypeOptions) -> Importance | None:
    if options.imatrix is None:
        return None
    whole = read_importance(options.imatrix)
    transforms = transforms_since(whole.selected(TypeOptions(), spec), spec)
    return replace(whole.selected(options, spec), transforms=transforms)


def _chosen(
    model: OpenedModel,
    output: OutputSpec,
    importance: Importance | None,
    uses_gptq: bool,
    covered: Container[str] | None = None,
) -> TypeChoice:
    """`covered` names the weights whose Hessians GPTQ will find; None stands for all."""
    spec = model.spec.with_warnings([])
    if (output.types.include_weights or output.types.exclude_weights) and not (importance and importance.sums):
        text = "No importance is used: --include-weights or --exclude-weights has no entry to keep."
        spec.warnings.append(note("no-importance", "--imatrix", text))
        importance = None  # as in llama-quantize
    tensors = rules.choose_types(spec, output, has_importance=bool(importance) or uses_gptq)
    if importance:
        tensors = importance.applied_to(tensors, spec.warnings)
    elif not uses_gptq:
        refuse_without_importance(tensors)
    if covered is not None or not uses_gptq:
        tensors = with_safer_types(tensors, spec.warnings, covered or ())
    return TypeChoice(replace(model, spec=spec), output, tensors, importance, uses_gptq)


def _with_embeddings(spec: ModelSpec) -> ModelSpec:
    """Unlike a plain type, a budget covers a GGUF file's embeddings. It leaves out the weights that an option holds."""
    weights = {name: replace(weight, follows_type=not weight.is_locked) for name, weight in spec.weights.items()}
    return replace(spec, weights=weights)


def _with_tags_where_they_apply(choices: list[TypeChoice]) -> list[TypeChoice]:
    """`--prec-a4` is an error for a file with no FP4, unless it is meant for another of the files."""
    meant = [choice.output.keys.prec_a4 for choice in choices if choice.output.keys.prec_a4 and choice.has_fp4]

    def untagged(choice: TypeChoice) -> TypeChoice:
        return replace(choice, output=replace(choice.output, keys=choice.output.keys.replace(prec_a4={})))

    return [untagged(it) if it.output.keys.prec_a4 in meant and not it.has_fp4 else it for it in choices]


def with_scales(choices: Sequence[TypeChoice], workers: Runner | None) -> list[TypeChoice]:
    """Choices for one model, with its NVFP4 global scales: measured now by `workers`, or else when a job needs one."""
    scaled = with_global_scales(choices[0].model.spec, [choice.tensors for choice in choices], workers)
    return [replace(choice, tensors=tensors) for choice, tensors in zip(choices, scaled, strict=True)]
