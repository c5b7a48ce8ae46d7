"""Follow a source back through its operations, to the sources that it is made of."""

from collections.abc import Container, Iterator

from .sources import Source


def inputs_of(source: Source) -> list[Source]:
    """The sources that an operation of any kind was given."""
    fields = [value if isinstance(value, tuple) else (value,) for value in vars(source).values()]
    return [each for field in fields for each in field if isinstance(each, Source)]


def origins_of(source: Source, known: Container[Source] = ()) -> Iterator[Source]:
    """The sources that one is derived from, and that are `known` or derived from no others."""
    inputs = [] if source in known else inputs_of(source)
    if not inputs:
        yield source
    for each in inputs:
        yield from origins_of(each, known)
