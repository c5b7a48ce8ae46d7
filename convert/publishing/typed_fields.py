"""A card's front matter by key, as it was typed: `no` and `1.10` stay what they are, and comments and order stay."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import yaml

from ..opening.front_matter import BrokenYaml, parse_front_matter

_COMMENTS_AT_THE_END = re.compile(r"(^#.*\n|^[ \t]*\n)*\Z", re.MULTILINE)


class Field(NamedTuple):
    """One key, or a run of comments and empty lines, which has no value."""

    value: Any
    text: str


def fields_in(front: str) -> dict[str, Field]:
    """Their texts make up the whole. A comment's key begins with `#`. Raises `BrokenYaml`, also for a repeated key."""
    values = parse_front_matter(front)
    pairs = _node_of(front).value if values else []
    keys = [key.value for key, _ in pairs]
    if twice := next((key for key in values if keys.count(key) > 1), None):
        raise BrokenYaml(f"it has {twice} twice")
    if any(key.start_mark.column for key, _ in pairs):  # it is indented or in braces, so no key of ours fits beside it
        return {pair[0].value: Field(values[pair[0].value], _in_block_style(pair)) for pair in pairs}
    starts, text = [key.start_mark.index for key, _ in pairs], front.replace("\t", "  ")
    fields = {"#": Field(None, text[: starts[0] if starts else None])}
    for key, start, end in zip(keys, starts, [*starts[1:], None], strict=False):
        comments = _COMMENTS_AT_THE_END.search(typed := text[start:end])
        cut = comments.start() if comments else len(typed)
        fields |= {key: Field(values[key], typed[:cut]), f"#{key}": Field(None, typed[cut:])}
    return {key: each for key, each in fields.items() if each.text}


def _node_of(text: str) -> Any:
    """With the place of each value. The text must have passed the limits of `parse_front_matter`."""
    return yaml.compose(text.replace("\t", "  "), yaml.BaseLoader)


def _in_block_style(pair: tuple[yaml.Node, yaml.Node]) -> str:
    mapping = yaml.MappingNode("tag:yaml.org,2002:map", [pair], flow_style=False)
    return str(yaml.serialize(mapping, Dumper=yaml.BaseDumper, allow_unicode=True))


def as_fields(values: dict[str, Any]) -> dict[str, Field]:
    """Each key with its YAML."""
    return {key: Field(it, yaml.safe_dump({key: it}, allow_unicode=True)) for key, it in values.items()}


def comments_in(field: Field) -> str:
    """Each on a line of its own. The value must have no ` #` in it, as none of ours does."""
    return "".join(f"{comment}\n" for comment in re.findall(r"(?:^|\s)(#.*)", field.text))


def tags_in(fields: dict[str, Field]) -> list[str]:
    """They may be a list, or a single one."""
    tags = fields["tags"].value if "tags" in fields else []
    return [str(tag) for tag in (tags if isinstance(tags, list) else [tags]) if tag]


def with_tags(field: Field, *, first: Sequence[str] = (), without: Collection[str] = ()) -> Field:
    """The field `tags`, with some put before the others and some left out. Those that stay keep their spelling."""
    old = tags_in({"tags": field})
    if (tags := [*first, *(tag for tag in old if tag not in without)]) == old:
        return field
    try:
        ((_, node),) = _node_of(field.text).value
    except yaml.YAMLError:  # it refers to another key
        return as_fields({"tags": tags})["tags"]
    text, items = field.text, node.value if isinstance(node, yaml.SequenceNode) else [node]
    added = [yaml.safe_dump([tag], default_flow_style=True, allow_unicode=True).strip()[1:-1] for tag in first]
    if isinstance(node, yaml.SequenceNode) and not node.flow_style:
        lines, indent = text.splitlines(keepends=True), " " * node.start_mark.column
        for line in (item.start_mark.line for item in items if item.value in without):
            lines[line] = comments_in(Field(None, lines[line]))
        lines.insert(node.start_mark.line, "".join(f"{indent}- {tag}\n" for tag in added))
        return Field(tags, "".join(lines))
    if not old or (not isinstance(node, yaml.SequenceNode) and re.search(r"[][{},\n]", old[0])):
        return Field(tags, as_fields({"tags": tags})["tags"].text + comments_in(field))
    kept = [text[item.start_mark.index : item.end_mark.index] for item in items if item.value not in without]
    return Field(tags, f"{text[: node.start_mark.index]}[{', '.join([*added, *kept])}]{text[node.end_mark.index :]}")
