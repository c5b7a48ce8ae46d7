"""What gguf-publish reports. `--json` prints it, and `schemas/publish.json` describes it."""

from typing import Literal

from pydantic import Field

from gguf_tools.common.diagnostics import Diagnostic
from gguf_tools.common.records import Record

State = Literal["published", "built", "missing"]


class BuildReport(Record):
    """One type of one model."""

    type: str
    found: State = Field(description="Before the run: current on the Hub, current on disk, or missing or stale.")
    edited: bool = Field(False, description="Whether only its metadata was stale, so that nothing is encoded again.")
    skipped: bool = Field(False, description="Whether it was left as it was found, since an earlier round failed.")
    files: list[str]
    size_bytes: int
    mean_kld: float | None
    outdone_by: str | None = Field(None, description="A file that is both smaller and nearer to the source.")
    runtimes: dict[str, bool] = Field({}, description="Whether it works in each runtime that was tried.")
    accepted: list[str] = Field([], description="The names of its differences from the source.")
    problems: list[str] = Field(description="What gguf-check or gguf-verify found.")


class ModelReport(Record):
    """One model of the recipe."""

    name: str
    outcome: Literal["done", "failed", "check failed"]
    error: str | None = None
    folder: str
    revision: str | None = Field(None, description="The source's commit, or a digest of its folder.")
    repo: str | None = None
    private: bool | None = Field(None, description="Whether the repository is private; null if there is none.")
    commit: str | None = Field(None, description="Null if nothing was uploaded.")
    rounds: int = Field(1, description="More than one if the disk cannot hold all files, which then do not stay.")
    builds: list[BuildReport] = []
    removed_from_repo: list[str] = Field(
        [], description="Files of the last release. In a dry run, those that would go."
    )
    removed_from_folder: list[str] = Field(
        [], description="Earlier builds that were split or named otherwise, files that had to make room, and the like."
    )
    warnings: list[str] = []
    diagnostics: list[Diagnostic] = Field([], description="The warnings, with their codes and subjects.")


class PublishReport(Record):
    """The result of gguf-publish."""

    schema_version: Literal[1] = 1
    dry_run: bool
    passed: bool
    models: list[ModelReport]
    seconds: float
