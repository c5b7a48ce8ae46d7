"""What the step that chooses types gives, and the plan that follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gguf_tools.planning.build_plan import build_plan
from gguf_tools.planning.importance import Importance
from gguf_tools.planning.model_spec import Choice
from gguf_tools.planning.output_spec import OutputSpec
from gguf_tools.planning.plan import PlannedModel
from gguf_tools.planning.split_plan import split_plan

from ..opening.source import OpenedModel


@dataclass(frozen=True)
class TypeChoice:
    """The types that one output gives to a model's weights."""

    model: OpenedModel  # with the warnings that the choice has added
    output: OutputSpec
    tensors: Choice
    importance: Importance | None
    uses_gptq: bool
    tags: Mapping[str, bool] = field(default_factory=dict)  # the activation precision that was picked

    @property
    def has_fp4(self) -> bool:
        """Whether the file has a tensor that takes a tag for its activations' precision."""
        return any(tensor.type.is_fp4 for tensor in (self.model.spec.defaults | self.tensors).values())

    @property
    def awaits_budget(self) -> bool:
        """Whether its types, and so its size and its name, are yet to be picked."""
        return self.output.types.has_budget and not self.output.assigned

    @property
    def quantizes(self) -> bool:
        """Whether any weight is rounded to blocks anew."""
        return any(tensor.type.block > 1 and not tensor.copied for tensor in self.tensors.values())

    def plan(self) -> PlannedModel:
        """Its files. Raises `Error` for a tag, a key or a split that the options cannot have."""
        spec, output = self.model.spec, self.output
        if self.awaits_budget and output.types.budgets_fp4:  # no weight takes a tag yet
            output = replace(output, keys=output.keys.replace(prec_a4={}))
        keys = self.importance.keys() if self.importance else {}
        plan = build_plan(spec, output.target, self.tensors, keys, output.keys, self.tags, is_calibrated=self.uses_gptq)
        path = self.model.path_of(output, output.target.name if output.target else plan.file_type)
        return PlannedModel(plan, split_plan(plan, path, output.splitting, spec.part_of), path)
