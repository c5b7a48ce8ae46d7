"""Run the steps of action.yml as GitHub's runner does. Only pip, setup-python and the cache are stand-ins."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field

import yaml

from tests.support.commands import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())

# What setup-python gives. Its venv is this interpreter, with no extra but those that its pip has been asked for.
_PYTHON = """#!/bin/sh
for venv; do :; done
mkdir -p "$venv/{layout}" && cd "$venv/{layout}"
cp {home}/pip {home}/python . && echo 'torch transformers tokenizers greenlet llama_cpp matplotlib' > {home}/absent
"""
_PIP = """#!/bin/sh
echo "$*" >> {home}/installs
case "$*" in *'[verify]') : > {home}/absent ;; *'[torch]') echo 'llama_cpp matplotlib' > {home}/absent ;; esac
"""
_VENV_PYTHON = '#!/bin/sh\nPYTHONPATH={home} exec {python} "$@"\n'
_SITE = """import pathlib, sys
sys.modules.update(dict.fromkeys(pathlib.Path(__file__).with_name("absent").read_text().split()))
"""


@dataclass
class Job:
    code: int = 0
    log: str = ""
    outputs: dict = field(default_factory=dict)
    summary: str = ""
    installs: list = field(default_factory=list)  # the arguments of each call of pip
    cache_keys: list = field(default_factory=list)
    steps: dict = field(default_factory=dict)  # of each that began, by name: all that it was given, as text
    commands: list = field(default_factory=list)  # the workflow commands that the runner obeyed


def run_action(workspace, inputs, env=None, *, layout="bin", until=None, action_path=ROOT):
    """Run it in `workspace`, up to the step that is named `until`."""
    home, temp, job = workspace.parent / "the runner", str(workspace.parent / "its temp"), Job()
    _set_up(home, layout)
    inputs = {name: each["default"] for name, each in ACTION["inputs"].items()} | inputs
    context = {f"inputs.{name}": value for name, value in inputs.items()}
    context |= {"toJSON(inputs)": json.dumps(inputs, indent=2), "steps.python.outputs.python-path": f"{home}/setup"}
    context |= {"runner.temp": temp, "runner.os": "Linux", "runner.arch": "X64", "github.run_id": "7"}
    runner = {"PATH": "/usr/bin:/bin", "HOME": str(workspace.parent), "RUNNER_TEMP": temp, "OMP_NUM_THREADS": "1"}
    runner |= {"GITHUB_ACTION_PATH": str(action_path), "GITHUB_OUTPUT": f"{home}/output"}
    runner |= {"GITHUB_STEP_SUMMARY": f"{home}/summary"}

    for step in ACTION["runs"]["steps"]:
        name = step.get("name") or step["uses"]
        if job.code or name == until:
            break
        if "if" in step and _evaluate(step["if"], context) == "false":
            continue
        given = {key: _expand(str(it), context) for key, it in (step.get("env", {}) | step.get("with", {})).items()}
        job.steps[name] = repr(given)
        if "uses" in step:
            job.cache_keys += [given["key"]] if "key" in given else []
            continue
        (home / "output").write_text("")
        (home / "step.sh").write_text(_expand(step["run"], context))
        command = [step["shell"], "--noprofile", "--norc", "-e", "-o", "pipefail", home / "step.sh"]
        done = subprocess.run(command, cwd=workspace, env=runner | (env or {}) | given, capture_output=True, text=True)
        job.code, job.log = done.returncode, job.log + done.stdout + done.stderr
        job.commands += _commands(done.stderr) + _commands(done.stdout)  # either stream may be read first
        for key, value in _pairs((home / "output").read_text()):
            context[f"steps.{step['id']}.outputs.{key}"] = value

    job.outputs = {name: _expand(each["value"], context) for name, each in ACTION["outputs"].items()}
    job.summary, job.installs = (home / "summary").read_text(), (home / "installs").read_text().splitlines()
    return job


def _set_up(home, layout):
    home.mkdir(exist_ok=True)
    words = {"home": shlex.quote(str(home)), "python": shlex.quote(sys.executable), "layout": layout}
    for name, script in {"setup": _PYTHON, "pip": _PIP, "python": _VENV_PYTHON}.items():
        (home / name).write_text(script.format(**words))
        (home / name).chmod(0o755)
    for name, text in {"sitecustomize.py": _SITE, "installs": "", "summary": ""}.items():
        (home / name).write_text(text)


def _expand(text, context):
    return re.sub(r"\$\{\{ (.*?) }}", lambda match: _evaluate(match[1], context), text)


def _evaluate(expression, context):
    if match := re.fullmatch(r"(\S+) ([=!])= '(\w*)'", expression):
        return json.dumps((_evaluate(match[1], context).lower() == match[3]) == (match[2] == "="))
    return context.get(expression, "") if expression.startswith("steps.") else context[expression]


def _pairs(text):
    lines = iter(text.split("\n"))
    for line in filter(None, lines):
        name, sign, rest = re.fullmatch(r"(.*?)(=|<<)(.*)", line).groups()
        yield name, rest if sign == "=" else "\n".join(iter(lines.__next__, rest))


def _commands(text):
    """A command starts a line, or in its older form stands anywhere. `stop-commands` holds to the end of its step."""
    obeyed, resume = [], None
    for line in text.splitlines():
        if match := re.match(r"\s*::([\w-]+).*?::(.*)", line) or re.search(r"##\[([\w-]+).*?](.*)", line):
            if resume:
                resume = None if match[1] == resume else resume
            elif match[1] == "stop-commands":
                resume = match[2]
            else:
                obeyed.append(match[1])
    return obeyed
