"""The docs name only pages, headings, files and flags that exist."""

import importlib
import re
import shlex
import tomllib

import pytest

from tests.support.commands import ROOT

pytestmark = pytest.mark.quick

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FOLDERS = ("convert", "gguf_tools", "tests", "benchmarks", "tools", "schemas", "examples", ".github")
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["scripts"]

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def resolves(link, page):
    """Whether a link's file exists, with the heading that GitHub gives its anchor to."""
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_of(script):
    command = importlib.import_module(SCRIPTS[script].partition(":")[0]).main
    return {"--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))}


def command_lines(page):
    """The words of each line of one of our commands, in shell blocks and in inline code."""
    blocks = CODE_BLOCK.findall(page.read_text(encoding="utf-8"))
    lines = [line.removeprefix("$ ") for kind, text in blocks if kind in ("sh", "console") for line in text.split("\n")]
    lines += re.findall(r"`([^`]+)`", prose(page))
    return [shlex.split(line, comments=True) for line in lines if line.partition(" ")[0] in SCRIPTS]


@every_page
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


@every_page
def test_named_files_exist(page):
    paths = re.findall(rf"`((?:{'|'.join(FOLDERS)})/[\w./-]*)`", prose(page))
    is_not_ours = re.compile(r"NAME|VERSION|^tools/mtmd/").search  # a placeholder, or a folder of llama.cpp
    assert [path for path in paths if not is_not_ours(path) and not (ROOT / path).exists()] == []


@every_page
def test_flags_exist(page):
    used = [(script, word.strip("[]").partition("=")[0]) for script, *words in command_lines(page) for word in words]
    assert [
        (script, word) for script, word in used if re.match(r"--?[a-z]", word) and word not in flags_of(script)
    ] == []


def test_the_readme_shows_every_command_and_page():
    readme = ROOT / "README.md"
    assert {words[0] for words in command_lines(readme) if len(words) > 1} == set(SCRIPTS)
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in prose(readme)] == []


def test_references_in_code_resolve():
    files = [ROOT / "action.yml", ROOT / "Makefile", ROOT / "pyproject.toml"]
    files += [
        path for name in FOLDERS for kind in ("py", "json", "toml", "yml") for path in (ROOT / name).rglob(f"*.{kind}")
    ]
    references = {
        (str(path.relative_to(ROOT)), link)
        for path in files
        if not path.is_relative_to(ROOT / "tests/data")
        for link in re.findall(r"(?<![\w/])docs/[\w-]+\.\w+(?:#[\w-]+)?", path.read_text(encoding="utf-8"))
    }
    assert references
    assert [(name, link) for name, link in references if not resolves(link, ROOT / "README.md")] == []


def test_the_example_family_is_the_real_one():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    _, example = CODE_BLOCK.findall(page.partition("## Adding a family")[2])[0]
    source = (ROOT / "convert/architectures/olmo.py").read_text(encoding="utf-8")
    assert [definition for definition in example.split("\n\n\n") if definition not in source] == []
