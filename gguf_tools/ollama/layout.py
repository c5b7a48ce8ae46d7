"""A chat template's layout: it can be run here, to check it, and written out for Go."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from . import go
from .forms import Form
from .pieces import Slot
from .scopes import MESSAGES, PRELUDE, GoScope, Loop, Printable, with_system_rule
from .trees import Branch, Tree, chosen


@dataclass(frozen=True)
class PromptLayout:
    """A decision tree for the whole prompt, and one for the body of each loop in it."""

    whole: Tree
    bodies: Mapping[Loop, Tree]
    system_in_place: bool

    def prompt(self, root: GoScope) -> str:
        """What Ollama makes of `go_lines` for this chat."""
        return "".join(self._texts(self.whole, root, {}, {}))

    def _texts(
        self, tree: Tree, scope: GoScope, values: dict[str, Printable], loops: dict[Loop, list[GoScope]]
    ) -> Iterator[str]:
        values, loops = values | scope.values, loops | scope.loops
        for atom in chosen(tree, scope.conditions):
            if isinstance(atom, Loop):
                for inner in loops[atom]:
                    yield from self._texts(self.bodies[atom], inner, values, loops)
            else:
                yield atom if isinstance(atom, str) else atom.form.apply(values[atom.expression].value)

    def go_lines(self) -> list[str]:
        """Lines for `go.joined`."""
        used: dict[Form, None] = {}
        lines = [self._completed(PRELUDE), *self._lines(self.whole, used)]
        for form in used:
            lines += [f"{{{{ define {go.string(form.name)} }}}}", *go.indented([form.definition]), "{{ end }}"]
        return lines

    def _completed(self, text: str) -> str:
        return with_system_rule(text, system_in_place=self.system_in_place)

    def _lines(self, tree: Tree, used: dict[Form, None]) -> Iterator[str]:
        for are_words, nodes in itertools.groupby(tree, lambda it: isinstance(it, str)):
            if are_words:
                yield f"{{{{ {go.string(''.join(map(str, nodes)))} }}}}"
                continue
            for node in nodes:
                if isinstance(node, Branch):
                    yield from self._choice(node, "if", used)
                elif isinstance(node, Loop):
                    yield self._completed(node.opening) if node == MESSAGES else node.opening
                    yield from go.indented(self._lines(self.bodies[node], used))
                    yield node.closing
                elif isinstance(node, Slot) and node.form.definition:
                    used[node.form] = None
                    yield f"{{{{ template {go.string(node.form.name)} ({node.expression}) }}}}"
                elif isinstance(node, Slot):
                    yield f"{{{{ {node.expression} }}}}"

    def _choice(self, choice: Branch, keyword: str, used: dict[Form, None]) -> Iterator[str]:
        condition, then, otherwise = choice
        if not then:
            condition, then, otherwise = f"not ({condition})", otherwise, then
        yield f"{{{{ {keyword} {condition} }}}}"
        yield from go.indented(self._lines(then, used))
        match otherwise:
            case (Branch() as only,):
                yield from self._choice(only, "else if", used)
            case ():
                yield "{{ end }}"
            case _:
                yield from ("{{ else }}", *go.indented(self._lines(otherwise, used)), "{{ end }}")
