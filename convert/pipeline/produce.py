"""The one way from a source to GGUF files. hf2gguf, gguf-requant, lora2gguf and gguf-publish all take it."""

import time

from gguf_tools.writing.report import Report

from ..opening import open_source
from ..opening.source import ModelSource
from ..transforms import transform
from .activations import with_activations
from .checks import check
from .choosing import choose_types
from .encoding import gptq, with_measured_scales
from .layer_maps import with_layer_maps
from .measuring import measure
from .modelfiles import plan_modelfiles
from .preflight import check_before_download, check_request, rehearse
from .request import Request
from .transforming import transform_each
from .writing import reports_of, resuming_request, workers_for, write


def produce(request: Request, source: ModelSource | None = None) -> list[Report]:
    """Write all outputs from one read and one calibration of the source, and give a report for each. Side files follow.

    `source` is for a caller that has opened it already. Raises `Error` if it cannot. No file is replaced until all
    are complete.
    """
    started, run = time.perf_counter(), request.run
    check_request(request)

    headers_only = run.dry_run and not request.runs_the_model
    source = source or open_source(request.location, request.reading, headers_only=headers_only)
    check_before_download(source, request)
    model, *side_models = source.models()
    restructured = transform(model, request.reading)
    request = with_layer_maps(source, restructured, request)
    if request.runs_the_model:  # so that a refusal does not wait for that
        rehearse(source, [model, *side_models], request)

    with (
        resuming_request(source, model, request) as saved,
        measure(source, model, request, saved) as statistics,
    ):
        models = transform_each(restructured, request, statistics)
        choices = choose_types(source, [*models, *side_models], request, statistics)
        choices = with_activations(choices, statistics, dry_run=run.dry_run)
        plans = check(source, choices, request)
        modelfiles = plan_modelfiles(source, plans, choices, request)
        if not run.dry_run:
            with workers_for(source, plans, request, saved) as workers:
                scaled = with_measured_scales(choices, request, workers, saved)
                encoded = gptq(scaled, statistics, request.calibration)
                if encoded is not choices:
                    plans = check(source, encoded, request)
                write(plans, workers, run, saved)
    return reports_of(plans, choices, modelfiles, request, time.perf_counter() - started)
