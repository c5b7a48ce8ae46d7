"""The check that every command makes of a file's header before it writes the file."""

from dataclasses import replace

from ..common.diagnostics import note
from ..common.errors import Error, raise_all
from ..container.parts import GgufModel
from ..container.reader import GgufFile, why_unreadable
from ..container.values import Metadata
from ..planning.plan import PlannedModel
from ..runtimes.jinja import MISSPELT
from ..storage.inputs import InputFile
from .check import faults_in_header, warnings_in_header
from .keys import TOKENS_KEY
from .shapes import misfits
from .unknown_names import unknown_names


def as_written(planned: PlannedModel) -> GgufModel:
    """The headers that reading the output would give. Its tensors cannot be read."""
    return GgufModel([GgufFile(InputFile(path, part.size, 0), part.header, 0) for path, part in planned.parts.items()])


def gated(
    planned: PlannedModel, keys_before: Metadata, source: GgufModel | None = None, *, keeps_faults: bool = False
) -> PlannedModel:
    """The output, with what gguf-check would warn of. Raises `Error` if it would fail that, or not load.

    `keys_before` are its keys before the options changed them. A fault that its `source` has too is only a warning
    if the command `keeps_faults`, or if the file is no text model: other runtimes take what llama.cpp does not.
    """
    model = as_written(planned)
    refusal = f"{planned.path.name} is not written, and nothing was changed."
    for part, plan in zip(model.parts, planned.parts.values(), strict=True):
        if cause := why_unreadable(part.header, len(plan.encoded_header)):
            raise Error(f"{refusal} It could not be read again: {cause}. Correct the options that set keys.")
    faults, inherited = faults_in_header(model), []
    if faults and source and (keeps_faults or TOKENS_KEY not in source.metadata):
        known = set(faults_in_header(source))
        faults, inherited = [it for it in faults if it not in known], [it for it in faults if it in known]
    # A source with such a name may be for a later llama.cpp.
    known_names = unknown_names(source.metadata) if source else []
    faults += [it.text for it in unknown_names(model.metadata) if it not in known_names]
    doubts = warnings_in_header(model)
    # A published template may have a slip in a branch that no chat takes, but one that was just given can be corrected.
    changed = [key for key, value in model.metadata.items() if keys_before.get(key) != value]
    faults += [it.text for it in doubts if it.code == MISSPELT and it.subject in changed and not faults]
    faults = faults or misfits(keys_before, model.metadata, model.tensors)
    try:
        raise_all("It", faults)
    except Error as error:
        raise Error(f"{refusal} {error}\nMend that in the source, or with the options that set keys.") from None
    warnings = [*planned.plan.warnings, *(note("inherited-fault", planned.path.name, it) for it in inherited)]
    return replace(planned, plan=replace(planned.plan, warnings=warnings + doubts))
