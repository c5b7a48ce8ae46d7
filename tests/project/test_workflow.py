"""The project's own GitHub workflows."""

import re

import pytest
import yaml

from tests.support.commands import ROOT, tool

WORKFLOWS = ROOT / ".github/workflows"


@pytest.mark.parametrize(
    ("name", "triggers", "commands"),
    [
        ("ci.yml", {"push", "pull_request"}, {".ci/run", "make quick"}),
        ("nightly.yml", {"schedule", "workflow_dispatch"}, {"make sweep", "make drift"}),
    ],
)
def test_it_passes_actionlint_and_runs_what_contributors_run(name, triggers, commands):
    assert tool("actionlint", WORKFLOWS / name) == ""
    workflow = yaml.load((WORKFLOWS / name).read_text(), yaml.BaseLoader)  # the usual loader reads `on` as true
    assert set(workflow["on"]) == triggers and workflow["permissions"] == {"contents": "read"}
    jobs = workflow["jobs"].values()
    assert not [job for job in jobs if "permissions" in job]
    assert commands <= {" ".join(step.get("run", "").split()[:2]) for job in jobs for step in job["steps"]}


def test_every_case_runs_in_ci_or_nightly(pytestconfig):
    assert "make test" in (ROOT / ".ci/run").read_text().splitlines()
    assert pytestconfig.getini("addopts")[-2:] == ["-m", "not sweep"]
    recipes = dict(re.findall(r"^(test|sweep):.*\n\t(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE))
    # Neither names a path or a keyword, so between them they select everything.
    assert recipes == {
        "test": "$(BIN)/pytest -n 2 $(ARGS)",
        "sweep": "$(BIN)/pytest -n 2 --dist worksteal -m sweep $(ARGS)",
    }
