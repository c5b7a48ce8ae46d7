"""The library side of gguf-publish."""

import time
from collections.abc import Callable
from pathlib import Path

from gguf_tools.common.errors import Error
from gguf_tools.options import PathLike, Progress
from gguf_tools.writing.report import readable

from .recipe import read_recipe
from .release import Release, Settings, folder_of
from .report import ModelReport, PublishReport


def publish(
    recipe: PathLike,
    out: PathLike = "dist",
    *,
    upload: bool = True,
    dry_run: bool = False,
    remote: bool = False,
    scheduler: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
    layer_progress: Progress | None = None,
    on_model: Callable[[ModelReport], None] | None = None,
) -> PublishReport:
    """Build, check and upload every model of a recipe. The arguments are the options of `gguf-publish`.

    A model's failure is in the report, and does not stop the others; `Error` is raised only for a bad recipe.
    `on_model` is called as each model ends.
    """
    started, path = time.perf_counter(), Path(recipe)
    entries = read_recipe(path).model
    settings = Settings(
        Path(out), path.parent, upload, dry_run, remote, scheduler, device, threads, progress, layer_progress
    )
    models = []
    for entry in entries:
        try:
            models.append(Release(entry, settings).run())
        except Exception as error:
            message = str(error) if isinstance(error, Error) else f"Unexpected {error!r}. Please report it."
            folder = readable(str(folder_of(entry, settings)))
            models.append(ModelReport(name=entry.name, outcome="failed", error=readable(message), folder=folder))
        if on_model:
            on_model(models[-1])
    passed = all(model.outcome == "done" for model in models)
    return PublishReport(dry_run=dry_run, passed=passed, models=models, seconds=round(time.perf_counter() - started, 3))
