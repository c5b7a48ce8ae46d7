"""An order is a draft with a type chosen for each weight, once for every file that is to be made of it."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..options import CalibrationOptions, KeyOptions, PlanOptions
from ..runtimes.targets import Target
from ..workers.threads import Runner
from .build_plan import build_plan
from .choose_types import choose_types
from .draft import Choice, Draft
from .global_scales import weights_to_scale, with_global_scales
from .importance import Importance, read_importance
from .low_bits import refuse_without_importance, with_safer_types
from .plan import Plan
from .split_plan import split_plan

Calibrate = Callable[[list[Choice]], list[Choice]]


@dataclass(frozen=True)
class PlannedModel:
    """One output: its plan as a whole, and that of each of its files."""

    plan: Plan
    parts: dict[Path, Plan]
    path: Path  # as it was asked for; the parts of a split model are named after it


@dataclass(frozen=True)
class Order:
    """What to make of one draft. There is a choice for each target."""

    draft: Draft
    targets: Sequence[Target | None]
    choices: list[Choice]
    options: PlanOptions
    path_for: Callable[[str | None], Path]  # from the name of the file's type
    importance: Importance | None
    calibrate: Calibrate | None

    def needs_a_pass(self, *, on_cluster: bool) -> bool:
        """Whether the weights must be read before the jobs run. A cluster's workers cannot share a global scale."""
        return bool(self.calibrate or (on_cluster and weights_to_scale(self.draft, self.choices)))

    def plans(self, run: Runner | None = None) -> list[PlannedModel]:
        """The output of each target. Raises `Error` for a tag, a key or a split that the options cannot have.

        With `run`, global scales are measured and weights are calibrated. Without, no weight is read or calibrated,
        and the jobs measure the scales.
        """
        choices = with_global_scales(self.draft, self.choices, run)
        if run and self.calibrate:
            choices = self.calibrate(choices)
        importance_keys = self.importance.keys() if self.importance else {}
        any_has_fp4 = any(map(self._has_fp4, choices))
        models = []
        for target, choice in zip(self.targets, choices, strict=True):
            keys: KeyOptions = self.options
            if any_has_fp4 and not self._has_fp4(choice):  # the tags are meant for the other files
                keys = keys.replace(prec_a4={})
            plan = build_plan(self.draft, target, choice, importance_keys, keys, is_calibrated=bool(self.calibrate))
            path = self.path_for(target.name if target else plan.file_type)
            models.append(PlannedModel(plan, split_plan(plan, path, self.options, self.draft.part_of), path))
        return models

    def _has_fp4(self, choice: Choice) -> bool:
        return any(tensor.type.is_fp4 for tensor in (self.draft.defaults | choice).values())


def in_place_of_calibration(options: CalibrationOptions) -> Calibrate | None:
    """For an order that is only checked. It encodes nothing, but a mix gets the types that it has when calibrated."""
    return list if options.calibrate else None


def order_of(
    draft: Draft,
    targets: Sequence[Target | None],
    options: PlanOptions,
    path_for: Callable[[str | None], Path],
    calibrate: Calibrate | None = None,
    calibrated: Container[str] | None = None,
) -> Order:
    """Choose the types of a draft for each target, and attach the importance matrix. Raises `Error` if it cannot.

    `calibrate` may encode weights in its own way. It is called only once every check has passed.
    `calibrated` names the weights that it will find the importance of; None stands for all.
    """
    choices = choose_types(draft, targets, options, has_importance=bool(options.imatrix or calibrate))
    importance = read_importance(options.imatrix) if options.imatrix else None
    draft = replace(draft, warnings=list(draft.warnings))
    if importance:
        choices = importance.applied_to(choices, draft.warnings)
    elif not calibrate:
        refuse_without_importance(choices)
    if calibrated is not None or not calibrate:
        choices = [with_safer_types(choice, draft.warnings, calibrated or ()) for choice in choices]
    return Order(draft, targets, choices, options, path_for, importance, calibrate)
