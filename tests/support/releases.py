"""Write a recipe, and read what gguf-publish made of it."""

import json
import re
import shlex

from tests.support.commands import conforming, invoke


def recipe_in(home, keys, source="tiny", version=2):
    (home / "recipe.toml").write_text(f'schema_version = {version}\n[[model]]\nsource = "{source}"\nname = "T"\n{keys}')
    return home / "recipe.toml"


def manifest_in(folder):
    return conforming(json.loads((folder / "manifest.json").read_text()), "manifest")


def assert_commands_reproduce(folder, home, monkeypatch):
    monkeypatch.chdir(home)
    card = (folder / "README.md").read_text()
    for line in re.findall(r"```sh\n(.*?)\n```", card, re.DOTALL)[-1].splitlines():
        invoke(*shlex.split(line))
    built = list(folder.glob("*.gguf"))
    assert built and all(path.read_bytes() == (home / path.name).read_bytes() for path in built)
