"""The project's own GitHub workflow."""

import yaml

from support.commands import ROOT, tool

WORKFLOW = ROOT / ".github/workflows/ci.yml"


def test_it_passes_actionlint_and_runs_what_contributors_run():
    assert tool("actionlint", WORKFLOW) == ""
    jobs = yaml.safe_load(WORKFLOW.read_text())["jobs"]
    assert {".ci/run", "make quick"} <= {step.get("run") for job in jobs.values() for step in job["steps"]}
