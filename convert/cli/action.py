"""The two steps of action.yml that read the recipe: `python -m hf2gguf.cli.action needs`, and then `publish`."""

import hashlib
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import uuid
from dataclasses import dataclass
from pathlib import Path

from gguf_tools.cli.process import exit_on_failure
from gguf_tools.cli.terminal import say
from gguf_tools.common.errors import Error, some
from gguf_tools.runtimes.installed import check_folders

from ..publishing import manifest
from ..publishing.needed_extra import needed_extra
from ..publishing.recipe import read_recipe
from .publish import exit_code, publish_and_show

_INPUT_NAMES = ("recipe", "out", "upload", "dry-run", "token", "verify", "remote", "device", "runtimes")
_DEVICE = re.compile(r"(auto|cpu|cuda|mps|xpu)(:\d{1,2})?")
_GPU_LISTINGS = (("nvidia-smi", "-L"), ("rocm-smi",), ("xpu-smi", "discovery"))


@dataclass(frozen=True)
class ActionInputs:
    """The action's inputs, but for the token, which the Hub's client takes from its own variable."""

    recipe: Path
    out: Path
    upload: bool
    dry_run: bool
    verify: bool | None  # None for auto
    remote: bool
    device: str
    runtimes: list[Path]


def read_inputs(text: str) -> ActionInputs:
    """From the runner's JSON, whose booleans the action's first step has checked. Raises `Error` for a bad input."""
    given = {name.lower(): value.strip() for name, value in json.loads(text).items()}
    if unknown := sorted(given.keys() - set(_INPUT_NAMES)):  # the runner only warns, and `dry_run` would upload
        raise Error(f"The action has no input {some(unknown)}. It takes {', '.join(_INPUT_NAMES)}.")
    for name in ("recipe", "out"):
        if len(given[name].splitlines()) != 1:
            raise Error(f"Set the input {name} to one path, on one line.")
    device = given["device"].lower()
    if not _DEVICE.fullmatch(device):
        raise Error(f"There is no device '{device}'. Set the input device to auto, cpu, cuda[:N], mps or xpu.")
    booleans = {name: value.lower() == "true" for name, value in given.items()}
    return ActionInputs(
        recipe=_path(given["recipe"]),
        out=_path(given["out"]),
        upload=booleans["upload"],
        dry_run=booleans["dry-run"],
        verify=None if given["verify"].lower() == "auto" else booleans["verify"],
        remote=booleans["remote"],
        device=device,
        runtimes=[_path(line.strip()) for line in given["runtimes"].splitlines() if line.strip()],
    )


def _path(text: str) -> Path:
    """No shell has seen it, so a leading ~ is still there."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 - it never raises


def find_needs(inputs: ActionInputs) -> int:
    """Tell the next steps what to install. Raises `Error` for a bad recipe or runtime, before that long install."""
    check_folders(inputs.runtimes)
    models = read_recipe(inputs.recipe)
    extra = needed_extra(models, verify=inputs.verify)
    if inputs.runtimes and not (extra == "verify" and any(model.entry.verify == "full" for model in models)):
        raise Error('No file would be run in the runtimes. Verify a model with verify = "full", or leave them out.')
    say(f"Installing the `{extra}` extra." if extra else "The recipe needs no extra.")
    torch = "gpu" if extra and _may_use_gpu(inputs.device.partition(":")[0]) else "cpu"
    _set_outputs({"extra": extra or "", "torch": torch, "wheel-key": _wheel_key()})
    return 0


def _may_use_gpu(device: str) -> bool:
    """A Mac's one build of torch has Metal."""
    return (sys.platform == "darwin" or any(map(_succeeds, _GPU_LISTINGS))) if device == "auto" else device != "cpu"


def _succeeds(command: tuple[str, ...]) -> bool:
    try:
        return subprocess.run(command, capture_output=True, timeout=60, check=False).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def _wheel_key() -> str:
    """All that the compiled llama.cpp depends on. pip's own cache heeds neither CMake's flags nor the C library."""
    home = Path(os.environ["GITHUB_ACTION_PATH"])
    system = [sys.implementation.cache_tag, sysconfig.get_platform(), platform.libc_ver(), platform.mac_ver()]
    sources = [(home / name).read_bytes() for name in ("action.yml", "pyproject.toml")]
    return hashlib.sha256(repr([system, sources]).encode()).hexdigest()


def run_publish(inputs: ActionInputs) -> int:
    """Do as gguf-publish does, and give its exit code. The outputs list the models that passed, if others failed."""
    options = {name: value for name, value in vars(inputs).items() if name != "verify"}
    with Path(os.environ["GITHUB_STEP_SUMMARY"]).open("a", encoding="utf-8") as summary:
        report = publish_and_show(summary, as_json=False, **options)
    released = [model for model in report.models if model.outcome == "done" and not report.dry_run]
    _set_outputs(
        {
            "repository": "\n".join(model.repo for model in released if model.repo),
            "manifest": "\n".join(str(Path(model.folder, manifest.NAME).absolute()) for model in released),
            "report": json.dumps(report.model_dump()),
        }
    )
    return exit_code(report)


def _set_outputs(outputs: dict[str, str]) -> None:
    """Each ends at a line that no value can foresee, so none can set another."""
    end = uuid.uuid4().hex
    with Path(os.environ["GITHUB_OUTPUT"]).open("a", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{name}<<{end}\n{value}\n{end}\n" for name, value in outputs.items())


def main(step: str) -> None:
    """Run a step, and end the process."""
    # Messages quote names from recipes and models, and the runner would obey a `::set-output` among them.
    resume = uuid.uuid4().hex
    say(f"::stop-commands::{resume}")
    try:
        with exit_on_failure(verbose=False):
            code = {"needs": find_needs, "publish": run_publish}[step](read_inputs(os.environ.pop("INPUTS")))
    finally:
        say(f"::{resume}::")
    sys.exit(code)


if __name__ == "__main__":
    main(sys.argv[1])
