"""Find the servers of llama.cpp and Ollama that are installed, and tell their versions."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import Error

LOOPBACK = "127.0.0.1"
_PROGRAMS = ("llama-server", "ollama")
# As in "version: 9222 (3c585b3)", or in "version: 1.0.0 (build 12000, commit 3c585b3)".
_LLAMA_CPP_VERSION = re.compile(r"version: (?:\S+ \(build )?(?P<build>\d+)(?: \(|, commit )(?P<commit>\w+)")
_OLLAMA_VERSION = re.compile(r"version is (\S+)")
_USERS_SETTINGS = re.compile(r"(LLAMA|OLLAMA|MTMD|XDG)_.*|.*_PROXY|HF_TOKEN", re.IGNORECASE)
_SECONDS = 60


@dataclass(frozen=True)
class Runtime:
    """A `llama-server` or an `ollama`, and its name with its version."""

    program: Path
    name: str

    @property
    def is_ollama(self) -> bool:
        """If not, it is llama.cpp."""
        return self.program.stem == "ollama"


def programs_in(folders: Sequence[Path], names: Sequence[str] = _PROGRAMS) -> list[Path]:
    """Those in the folders, or with none those on PATH. A program may stand in place of its folder."""
    found = [] if folders else [shutil.which(name) for name in names]
    for place in folders:
        folder = place.parent if place.is_file() else place
        found += [shutil.which(folder.absolute() / name) for name in names if folder == place or place.stem == name]
    return list(dict.fromkeys(Path(path).absolute() for path in found if path))


def check_folders(folders: Sequence[Path]) -> None:
    """Raise `Error` if one of `--runtimes` holds no runtime. One with only llama-cli passes, and is warned of later."""
    for folder in folders:
        if not programs_in([folder], (*_PROGRAMS, "llama-cli")):
            raise Error(f"{folder} has neither llama-server nor ollama. Give --runtimes the folder that holds it.")


def runtimes_in(folders: Sequence[Path]) -> list[Runtime]:
    """Those of `--runtime`. Raises `Error` if a folder holds none, or one does not run."""
    for folder in folders:
        if not programs_in([folder]):
            raise Error(f"{folder} has neither llama-server nor ollama. Give --runtime the folder that holds it.")
    return list(map(identified, programs_in(folders))) if folders else []


def own_environment(home: Path, port: int) -> dict[str, str]:
    """For a runtime that is to see none of the user's models, settings or proxies, and to stay on this machine."""
    kept = {name: value for name, value in os.environ.items() if not _USERS_SETTINGS.fullmatch(name)}
    homes = dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA", "APPDATA"), str(home))
    return kept | homes | {"OLLAMA_HOST": f"{LOOPBACK}:{port}", "OLLAMA_NO_CLOUD": "1"}


def identified(program: Path) -> Runtime:
    """Raises `Error` if the program does not tell its version."""
    # Ollama first asks a server. This port is ours, and refuses it.
    with tempfile.TemporaryDirectory() as home, socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        environment = own_environment(Path(home), closed.getsockname()[1])
        try:
            done = subprocess.run(
                [program, "--version"],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SECONDS,
                check=False,
            )
            said = (done.stdout + done.stderr).decode(errors="replace")
        except (OSError, subprocess.TimeoutExpired) as error:
            said = str(error)
    if stated := _OLLAMA_VERSION.search(said):
        return Runtime(program, f"Ollama {stated[1]}")
    if stated := _LLAMA_CPP_VERSION.search(said):
        # conda-forge's builds state no number, but their package does.
        packages = [path.name.split("-")[1] for path in program.parent.parent.glob("conda-meta/llama.cpp-*.json")]
        number = packages[0] if packages else stated["build"]
        name = f"llama.cpp, commit {stated['commit']}" if number in ("0", "1") else f"llama.cpp b{number}"
        return Runtime(program, name)
    cause = " ".join(said.split())[-200:].rstrip(".") or "it prints nothing"
    raise Error(f"{program} does not tell its version: {cause}. Install it again.")
