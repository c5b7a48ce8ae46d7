"""Try a release's files in the runtimes that are installed: builds of llama.cpp, and Ollama."""

import contextlib
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error
from gguf_tools.common.steps import log_step
from gguf_tools.workers.threads import thread_count

from . import ollama
from .manifest import About, Build, Role, Use
from .settings import Settings

logger = logging.getLogger(__name__)

OLLAMA = "Ollama"
SIDE_FLAGS = {"mmproj": ["--mmproj"], "mtp": ["--spec-type", "draft-mtp", "--model-draft"], "lora": ["--lora"]}
_ONE_TOKEN = ["-n", "1", "--grammar", "root ::= [a-z ]+"]  # llama-cli aborts on an answer of half a character
_TRIALS: dict[Use, list[str]] = {
    "chat": ["llama-cli", "--single-turn", *_ONE_TOKEN],
    "completion": ["llama-completion", "-no-cnv", *_ONE_TOKEN],
    "embedding": ["llama-embedding"],
    "ranking": ["llama-embedding", "--pooling", "rank"],
}
# As in "version: 9222 (3c585b3)", or in "version: 1.0.0 (build 12000, commit 3c585b3)".
_VERSION = re.compile(r"version: (?:\S+ \(build )?(?P<build>\d+)(?: \(|, commit )(?P<commit>\w+)")
_SECONDS = 3600  # a large model loads slowly

# Whether a text model runs, with these side files. None if there is no way to try.
_Runs = Callable[[Path, Mapping[Role, Path]], bool | None]


def check_folders(folders: Sequence[Path]) -> None:
    """Raise `Error` if one holds no runtime."""
    for folder in folders:
        if not _programs("llama-cli", [folder]) + _programs("ollama", [folder]):
            raise Error(
                f"{folder} has neither llama-cli nor ollama. Give --runtimes the folder that holds the program."
            )


def _programs(name: str, folders: Sequence[Path]) -> list[Path]:
    found = [shutil.which(name, path=folder) for folder in folders] if folders else [shutil.which(name)]
    return [Path(os.path.abspath(path)) for path in found if path]  # noqa: PTH100 - its neighbours are beside the link


def try_runtimes(on_disk: Mapping[Path, Build], about: About, settings: Settings, warnings: list[Diagnostic]) -> None:
    """Note in each build how it does in each runtime that it was not yet tried in. The keys are the builds' paths."""
    folders, threads = settings.runtimes, thread_count(settings.threads)
    for program in _programs("llama-cli", folders):
        if name := _llama_cpp_name(program, warnings):
            _try_each(name, partial(_runs_in_llama_cpp, program, about, threads), on_disk)
    for program in _programs("ollama", folders):
        log_step("Starting %s", program)
        try:
            with ollama.serving(program, next(iter(on_disk)).parent) as server:
                name = f"{OLLAMA} {server.ask('version')['version']}"
                unrotated = {path: build for path, build in on_disk.items() if not build.is_rotated}
                _try_each(name, partial(_runs_in_ollama, server, about, threads), unrotated)
        except Error as error:
            warnings.append(note("runtime-not-tried", str(program), f"{error}, so the files were not tried in Ollama."))


def _try_each(name: str, runs: _Runs, on_disk: Mapping[Path, Build]) -> None:
    """A side file is tried with the smallest text model that runs there."""
    for path, build in sorted(on_disk.items(), key=lambda item: (item[1].role != "model", item[1].size_bytes)):
        models = [it for it, other in on_disk.items() if other.role == "model" and other.runtimes.get(name)]
        if name in build.runtimes or not (models or build.role == "model"):
            continue
        log_step("Trying %s in %s", path.name, name)
        if build.role == "model":
            outcome = runs(path, {})
        else:
            outcome = runs(min(models, key=lambda model: on_disk[model].size_bytes), {build.role: path})
        if outcome is not None:
            build.runtimes[name] = outcome


def _runs_in_ollama(
    server: ollama.Server, about: About, threads: int, model: Path, side_files: Mapping[Role, Path]
) -> bool | None:
    return None if "mtp" in side_files or about.use == "ranking" else server.runs(about, threads, model, side_files)


def _runs_in_llama_cpp(
    cli: Path, about: About, threads: int, model: Path, side_files: Mapping[Role, Path]
) -> bool | None:
    name, *flags = _TRIALS["chat" if side_files.keys() - {"lora"} else about.use]
    program = shutil.which(name, path=cli.parent)
    if not program:
        return None
    flags += [word for role, path in side_files.items() for word in (*SIDE_FLAGS[role], str(path))]
    command = [program, "-m", str(model), *flags, "-p", "Hello", "-c", "512", "-t", str(threads), "--no-warmup"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return None
    if done.returncode:
        logger.info("%s ends with: %s", name, done.stderr[-1000:].decode(errors="replace"))
    return done.returncode == 0


def _llama_cpp_name(program: Path, warnings: list[Diagnostic]) -> str | None:
    """By the number of its build, or else by its commit. conda-forge's state no number, but their package does."""
    stated = None
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run([program, "--version"], capture_output=True, timeout=60, check=False)
        stated = _VERSION.search((done.stdout + done.stderr).decode(errors="replace"))
    if not stated:
        text = f"{program} does not tell its version, so the files were not tried in it."
        warnings.append(note("runtime-not-tried", str(program), text))
        return None
    packages = [path.name.split("-")[1] for path in program.parent.parent.glob("conda-meta/llama.cpp-*.json")]
    number = packages[0] if packages else stated["build"]
    return f"llama.cpp, commit {stated['commit']}" if number in ("0", "1") else f"llama.cpp b{number}"
