"""Find a short decision tree that gives each example's text from the example's conditions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .pieces import TAG, Atom

Atoms = tuple[Atom, ...]
_Outcomes = dict[Atoms, int]  # each text, with a bit for each example that has it


class Branch(NamedTuple):
    """An `if` of Go's."""

    condition: str
    then: "Tree"
    otherwise: "Tree"


Tree = tuple[Atom | Branch, ...]


class Example(NamedTuple):
    """What the template gave for one scope."""

    conditions: Mapping[str, bool]
    atoms: Atoms


def tree_for(examples: Sequence[Example]) -> Tree:
    """Of examples whose conditions are all alike, the first wins."""
    distinct: dict[tuple[tuple[str, bool], ...], Atoms] = {}
    for conditions, atoms in examples:
        distinct.setdefault(tuple(conditions.items()), atoms)
    holds: dict[str, int] = {}
    for number, pairs in enumerate(distinct):
        for condition, is_true in pairs:
            holds[condition] = holds.get(condition, 0) | is_true << number
    return _tree(_merged((atoms, 1 << number) for number, atoms in enumerate(distinct.values())), holds)


def chosen(tree: Tree, conditions: Mapping[str, bool]) -> Iterator[Atom]:
    """The atoms of the branches that these conditions take."""
    for node in tree:
        if isinstance(node, Branch):
            yield from chosen(node.then if conditions[node.condition] else node.otherwise, conditions)
        else:
            yield node


def common_start(texts: Iterable[Sequence[Atom]]) -> int:
    """How many atoms they all begin with."""
    columns = list(zip(*texts, strict=False))
    return next((number for number, column in enumerate(columns) if len(set(column)) > 1), len(columns))


def _tree(outcomes: _Outcomes, holds: dict[str, int]) -> Tree:
    if len(outcomes) <= 1:
        return next(iter(outcomes), ())
    first = next(iter(outcomes))
    if start := common_start(outcomes):
        return (*first[:start], *_tree({atoms[start:]: bits for atoms, bits in outcomes.items()}, holds))
    if end := common_start(atoms[::-1] for atoms in outcomes):
        return (*_tree({atoms[:-end]: bits for atoms, bits in outcomes.items()}, holds), *first[-end:])
    if (anchor := _anchor(outcomes)) is not None:
        before = _merged((atoms[: atoms.index(anchor)], bits) for atoms, bits in outcomes.items())
        after = _merged((atoms[atoms.index(anchor) + 1 :], bits) for atoms, bits in outcomes.items())
        return (*_tree(before, holds), anchor, *_tree(after, holds))
    splits = {condition: (_among(outcomes, bits), _among(outcomes, ~bits)) for condition, bits in holds.items()}
    useful = [condition for condition, sides in splits.items() if all(sides)]
    # A condition that matters sends each text to one side, and any other repeats texts on both.
    best = min(useful, key=lambda it: sum(len(side) for side in splits[it]))
    return (Branch(best, *(_tree(side, holds) for side in splits[best])),)


def _anchor(outcomes: _Outcomes) -> Atom | None:
    """A value or a tag that each text has once. What is before it and after it can be explained apart."""
    counts = [Counter(atoms) for atoms in outcomes]
    shared = [it for it in counts[0] if all(count[it] == 1 for count in counts)]
    anchors = [it for it in shared if not isinstance(it, str) or TAG.fullmatch(it)]
    return anchors[len(anchors) // 2] if anchors else None


def _among(outcomes: _Outcomes, examples: int) -> _Outcomes:
    return {atoms: bits & examples for atoms, bits in outcomes.items() if bits & examples}


def _merged(pairs: Iterable[tuple[Atoms, int]]) -> _Outcomes:
    outcomes: _Outcomes = {}
    for atoms, bits in pairs:
        outcomes[atoms] = outcomes.get(atoms, 0) | bits
    return outcomes
