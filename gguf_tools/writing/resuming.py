"""Say what a run is, so that a later one can tell whether it may go on from this one's work."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ..common.version import build
from ..container.parts import read_model
from ..options import RunOptions, files_named
from ..options.declaration import declarations, flag_of
from ..planning.order import Request
from ..storage.digests import digests_of
from ..storage.saved_work import Fingerprint, SavedWork
from ..storage.targets import real_path

# These change no byte, like all of `RunOptions`. The source's own version stands for those that name it.
_IRRELEVANT = {"layer_progress", "remote", "revision", "base", "base_revision", "max_buffer_size"}


@contextlib.contextmanager
def resuming(
    first_output: Path, source: Callable[[], Mapping[str, str]], types: Sequence[str | None], options: RunOptions
) -> Iterator[SavedWork | None]:
    """The saved work of a run, or None without `--resume`. It is deleted if the block ends with no exception.

    `source` gives a version for each file or repository that the run has read. It is called only when there is work to
    save or to take over. By then all files are open, and a run that is refused has not waited for their digests.
    """
    if not options.resume or options.dry_run:
        yield None
        return
    settings = _settings(types, options)
    saved = SavedWork(first_output, lambda: Fingerprint(source(), settings, build()))
    try:
        yield saved
    except BaseException as stop:
        if kept := saved.close(is_finished=False):
            stop.add_note(f"The work so far is kept in {', '.join(map(str, kept))}. Run the same command to go on.")
        raise
    saved.close(is_finished=True)


def resuming_requests(
    requests: Sequence[Request[Any]], source: Callable[[], Mapping[str, str]]
) -> AbstractContextManager[SavedWork | None]:
    """Likewise, for a run that serves several requests."""

    def names(request: Request[Any]) -> list[str | None]:
        return [target.name if target else None for target in request.targets]

    first, *others = requests
    types = names(first) + [repr(_settings(names(other), other.options)) for other in others]
    return resuming(first.path_for(types[0]), source, types, first.options)


def file_versions(paths: Iterable[Path]) -> dict[str, str]:
    """The digest of each file. A link goes by its own name, which says what the file is to the model."""
    return {str(real_path(path.parent) / path.name): digest for path, digest in digests_of(paths).items()}


def _settings(types: Sequence[str | None], options: RunOptions) -> dict[str, str]:
    ignored = _IRRELEVANT | {each.name for each in declarations(RunOptions)}
    settings = {"the types": repr(list(types))}
    for each in declarations(type(options)):
        if each.name not in ignored:
            value = getattr(options, each.name)
            settings[flag_of(each)] = repr(list(value.items())) if isinstance(value, Mapping) else str(value)
    files = list(filter(Path.is_file, files_named(options)))
    if (other := getattr(options, "types_from", None)) in files:  # a whole model, of which only this is read
        files.remove(other)
        settings[str(other)] = repr([(name, it.type.name) for name, it in read_model(other).tensors.items()])
    return settings | file_versions(files)
