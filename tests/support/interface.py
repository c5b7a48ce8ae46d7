"""Describe the public interface as plain facts, and find those that a later version has broken.

A description maps a subject, such as a function or a flag, to its facts. Run this file at a release to print one.
"""

import importlib
import inspect
import json
from importlib.metadata import distribution
from pathlib import Path

import click

SCHEMAS = Path(__file__).parents[2] / "schemas"
DOCUMENTS_WE_READ = {"manifest", "metadata-override", "modelopt-config", "profile", "recipe"}
REQUIRES = "requires "
# Each has its upgrade step in CHANGELOG.md.
DELIBERATE_BREAKS = ["recipe JSON.model[].private no longer defaults to false"]


def breaks(released, current):
    """A fact may be added and never removed. A requirement is the reverse: it may be dropped, and never added."""
    found = []
    for subject, promised in released.items():
        if subject not in current:
            found.append(f"{subject} is gone")
            continue
        for fact in promised:
            if not fact.startswith(REQUIRES) and fact not in current[subject]:
                found.append(f"{subject} no longer {fact}")
        for fact in current[subject]:
            if fact.startswith(REQUIRES) and fact not in promised:
                found.append(f"{subject} now {fact}")
    return found


def describe_function(name, function):
    """Keywords behind `**options` do not show in a signature; test_keywords.py holds those."""
    facts = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts.append(f"takes {parameter.name} at position {position}")
        if parameter.kind != parameter.POSITIONAL_ONLY:
            facts.append(f"takes {parameter.name} by name")
        if parameter.default is parameter.empty:
            facts.append(REQUIRES + parameter.name)
        else:
            facts.append(f"defaults {parameter.name} to {json.dumps(parameter.default, default=str)}")
    return {name: facts}


def describe_package(name, leave_out=()):
    package = importlib.import_module(name)
    description = {}
    for member in package.__all__:
        subject = f"{name}.{member}"
        if subject in leave_out:
            continue
        value = getattr(package, member)
        if not inspect.isclass(value):
            description |= describe_function(subject, value)
        elif issubclass(value, Exception):
            description[subject] = ["is an exception"]
        else:
            description[subject] = [f"has the field {field}" for field in value.model_fields]
    return description


def _describe_flag(option, spelling):
    facts = ["is a switch" if option.is_flag else f"takes {option.nargs} value"]
    if option.multiple:
        facts.append("is repeatable")
    if spelling in option.secondary_opts:
        facts.append(f"undoes {option.opts[0]}")
    if spelling in option.opts:
        facts += [f"is the same as {other}" for other in option.opts if other != spelling]
    if option.show_default or option.secondary_opts:
        facts.append(f"defaults to {json.dumps(option.default, default=str)}")
    if isinstance(option.type, click.Choice):
        facts += [f"takes {option.type.normalize_choice(choice, None)}" for choice in option.type.choices]
        if not option.type.case_sensitive:
            facts.append("ignores case")
    return facts


def describe_command(name, command):
    description = {name: []}
    parameters = command.get_params(click.Context(command, **command.context_settings))
    for position, argument in enumerate(it for it in parameters if isinstance(it, click.Argument)):
        description[name].append(f"takes argument {position + 1}")
        if argument.nargs == -1:
            description[name].append(f"repeats argument {position + 1}")
        if argument.required:
            description[name].append(f"{REQUIRES}argument {position + 1}")
    for option in (it for it in parameters if isinstance(it, click.Option)):
        if option.required:
            description[name].append(REQUIRES + option.opts[0])
        for spelling in sorted(option.opts + option.secondary_opts):
            description[f"{name} {spelling}"] = sorted(_describe_flag(option, spelling))
    return description


def _alternatives(node, schema):
    if "$ref" in node:
        return _alternatives(schema["$defs"][node["$ref"].rpartition("/")[2]], schema)
    if "anyOf" in node:
        return [leaf for branch in node["anyOf"] for leaf in _alternatives(branch, schema)]
    return [node]


def describe_schema(name, schema, *, is_read):
    """Every field, however deep. One that we read may gain a type; one that we write may not, as readers would fail."""
    description = {}

    def visit(subject, node):
        alternatives = _alternatives(node, schema)
        types = sorted({each.get("type", "any") for each in alternatives})
        facts = [f"may be {kind}" for kind in types] if is_read else [f"is {' or '.join(types)}"]
        description[subject] = facts
        if is_read and "default" in node:
            facts.append(f"defaults to {json.dumps(node['default'])}")
        for each in alternatives:
            values = [each["const"]] if "const" in each else each.get("enum", [])
            facts += [f"may be {json.dumps(value)}" for value in values]
            facts += [(REQUIRES if is_read else "always has ") + field for field in each.get("required", [])]
            for field, child in each.get("properties", {}).items():
                visit(f"{subject}.{field}", child)
            if "items" in each:
                visit(f"{subject}[]", each["items"])
            if isinstance(each.get("additionalProperties"), dict):
                visit(f"{subject}.*", each["additionalProperties"])

    visit(name, schema)
    return description


def describe(schemas=SCHEMAS, leave_out=()):
    """The installed packages and commands, and the JSON documents of `schemas`."""
    description = describe_package("hf2gguf", leave_out) | describe_package("gguf_tools")
    models = importlib.import_module("hf2gguf").supported_models()
    description["supported models"] = [f"include {model}" for model in models]
    for script in distribution("hf2gguf").entry_points.select(group="console_scripts"):
        description |= describe_command(script.name, script.load())
    for path in sorted(schemas.glob("*.json")):
        is_read = path.stem in DOCUMENTS_WE_READ
        description |= describe_schema(f"{path.stem} JSON", json.loads(path.read_text()), is_read=is_read)
    return description


def as_text(description):
    """JSON with a line for each subject."""
    lines = [f" {json.dumps(subject)}: {json.dumps(facts)}" for subject, facts in description.items()]
    return "{\n" + ",\n".join(lines) + "\n}"


if __name__ == "__main__":
    print(as_text(describe()))
