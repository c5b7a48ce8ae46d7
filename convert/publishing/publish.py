"""Release every model of a recipe, as gguf-publish does."""

import time
from collections.abc import Callable
from pathlib import Path

from gguf_tools.common.errors import Error
from gguf_tools.common.records import readable
from gguf_tools.options import PathLike, Progress
from gguf_tools.options.declaration import naming
from gguf_tools.options.keywords import Count, Paths
from gguf_tools.options.validation import validated
from gguf_tools.options.values import as_paths
from gguf_tools.runtimes.installed import check_folders
from gguf_tools.storage.digests import each_file_digested_once

from .parsing import files_of
from .recipe import ModelRecipe, read_recipe
from .release import Release, folder_of
from .release_file import ReleaseFile
from .report import ModelReport, PublishReport
from .settings import Settings


@validated
def publish(
    recipe: PathLike,
    out: PathLike = "dist",
    *,
    upload: bool = True,
    dry_run: bool = False,
    remote: bool = False,
    scheduler: str | None = None,
    device: str = "auto",
    threads: Count | None = None,
    runtimes: Paths = (),
    progress: Progress | None = None,
    layer_progress: Progress | None = None,
    on_model: Callable[[ModelReport], None] | None = None,
) -> PublishReport:
    """Build, check and upload every model of a recipe. The arguments are the options of `gguf-publish`.

    A model's failure is in the report, and does not stop the others; `Error` is raised only for a bad recipe.
    `on_model` is called as each model ends.
    """
    started = time.perf_counter()
    wanted = []
    for model in read_recipe(Path(recipe)):
        with naming(f"{model.path}: {model.entry.name}"):
            wanted.append((model, files_of(model)))
    settings = Settings(
        out=Path(out),
        upload=upload,
        dry_run=dry_run,
        remote=remote,
        scheduler=scheduler,
        device=device,
        threads=threads,
        runtimes=as_paths(runtimes),
        progress=progress,
        layer_progress=layer_progress,
    )
    check_folders(settings.runtimes)
    models = []
    for model, files in wanted:
        models.append(_release(model, files, settings))
        if on_model:
            on_model(models[-1])
    passed = all(model.outcome == "done" for model in models)
    return PublishReport(dry_run=dry_run, passed=passed, models=models, seconds=round(time.perf_counter() - started, 3))


def _release(recipe: ModelRecipe, files: list[ReleaseFile], settings: Settings) -> ModelReport:
    """Any failure becomes a report, so that the other models go on."""
    release, entry = None, recipe.entry
    try:
        with each_file_digested_once():
            release = Release(recipe, files, settings)
            return release.run()
    except Exception as error:
        message = str(error) if isinstance(error, Error) else f"Unexpected {error!r}. Please report it."
        folder = readable(str(folder_of(entry, settings)))
        removed = release.removals() if release else {}
        return ModelReport(name=entry.name, outcome="failed", error=readable(message), folder=folder, **removed)
