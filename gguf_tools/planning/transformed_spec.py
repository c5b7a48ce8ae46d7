"""The spec of a model once a transform has changed its tensors."""

from dataclasses import replace

from ..runtimes.transform_record import TransformRecord, replay
from .model_spec import ModelSpec
from .reasons import Action, Cause, Reason


def transformed_spec(spec: ModelSpec, record: TransformRecord) -> ModelSpec:
    """With the record's keys, and with the sources that replaying it gives. Nothing is read."""
    before = {it.name: spec.weights[it.name].source if it.name in spec.weights else it.source for it in spec.tensors}
    changed = {name: source for name, source in replay(record, before).items() if source is not before[name]}
    tensors, weights = dict(spec.defaults), dict(spec.weights)
    for name, source in changed.items():
        tensors[name] = replace(tensors[name], source=source, copied=False)
        if tensors[name].action is Action.KEPT:
            tensors[name] = replace(tensors[name], reason=Reason(Cause.TRANSFORMED))
        if name in weights:
            columns = record.input_transform(name, source.row_length)
            weights[name] = replace(weights[name], source=source, transform=columns)
    return replace(spec, metadata=spec.metadata | record.keys(), tensors=list(tensors.values()), weights=weights)
