"""The pipeline's step that runs the model. It imports torch only if an output needs that."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.storage.saved_work import SavedWork

from ..opening.source import ModelSource, OpenedModel
from .request import Request

if TYPE_CHECKING:
    from ..measuring.fisher import Fisher
    from ..measuring.prepared import Prepared
    from ..measuring.workspace import Workspace


@dataclass(frozen=True)
class Statistics:
    """What is known of the source model, by transformers' names, so that it holds whatever its tensors become.

    Hessians are not here: each is as large as its layer, so GPTQ gathers them one layer at a time.
    """

    prepared: "Prepared"  # the runner and the text
    workspace: "Workspace"
    _by_model: dict[int, "Prepared"] = field(default_factory=dict)

    @cached_property
    def fisher(self) -> "Fisher":
        """It is measured when it is first needed, so a dry run with a plain type runs no layer."""
        from ..measuring.fisher import measure_fisher

        return measure_fisher(self.prepared, self.workspace)

    def importance(self, model: OpenedModel, name: str) -> Floats | None:
        """The mean squared input of each column of a weight, as [experts, columns]; None if it has no site."""
        site = self.prepared_for(model).sites_with_head.get(name)
        if site is None:
            return None
        means = np.zeros((site.source.matrices, site.source.row_length), np.float32)
        for expert in range(len(means)):
            if (own := self.fisher.mean_squares((site.parameter, expert))) is not None:
                means[expert] = own[site.columns]
        return means

    def prepared_for(self, model: OpenedModel) -> "Prepared":
        """With the sites of the model's tensors as they are after any fusion."""
        from ..running.sites import sites_of

        prepared, mapped = self.prepared, model.mapped
        if mapped is None or mapped is prepared.model:
            return prepared
        if id(mapped) not in self._by_model:  # the entry keeps the model, and so its id
            sites = sites_of(mapped.tensors, prepared.runner.parameters)
            self._by_model[id(mapped)] = replace(prepared, model=mapped, sites=sites)
        return self._by_model[id(mapped)]


@contextlib.contextmanager
def measure(
    source: ModelSource, model: OpenedModel, request: Request, saved: SavedWork | None
) -> Iterator[Statistics | None]:
    """The statistics that the outputs need, or None. They are valid only inside the block, being in scratch files.

    With `saved` work, it goes on from where an earlier run stopped. Raises `Error` if the model cannot be run.
    """
    if not request.runs_the_model:
        yield None
        return
    from ..measuring.prepared import prepare
    from ..measuring.workspace import Workspace
    from ..rebuilding.model import rebuilt_model
    from ..text.chunks import DEFAULT_CHUNKS

    mapped = rebuilt_model(source.gguf) if source.gguf else model.mapped
    assert mapped
    calibration, outputs, threads = request.calibration, request.outputs, request.run.threads
    chunks = calibration.chunks or DEFAULT_CHUNKS
    text, device, context = calibration.calibrate, calibration.device, calibration.context
    prepared = prepare(mapped, text, device, context, chunks, threads, broadened=True, is_exact=False)
    with Workspace(model.path_of(outputs[0], None).parent, saved) as workspace:
        yield Statistics(prepared, workspace)
