"""Changes single fields of a config's text, and leaves its comments and layout as they are.

The text must be one that the server's parser accepts. A path has a field's name at each level. In
a repeated field, an index follows the name.
"""

import re
from dataclasses import dataclass, field

from ..repository.config.pbtxt.tokens import CLOSERS, tokenize

EditPath = tuple[str | int, ...]


@dataclass
class _FieldSpan:
    """Where one value of a field stands. The items of a list share `start` and `end`."""

    name: str
    start: int = 0
    end: int = 0
    value_start: int = 0
    value_end: int = 0
    children: list["_FieldSpan"] = field(default_factory=list)

    def all(self, name: str) -> list["_FieldSpan"]:
        return [child for child in self.children if child.name == name]


class PbtxtEditor:
    """A config's `text`, with the edits so far."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._newline = "\r\n" if "\r\n" in text else "\n"

    def has(self, *path: str | int) -> bool:
        return not self._descend(path)[1]

    def set(self, path: EditPath, value: str) -> None:
        """Give a field this value, and add the field and its parents if they are missing."""
        span, missing = self._descend(path)
        if not missing:
            self._splice(span.value_start, span.value_end, value)
            return
        *parents, name = (part for part in missing if isinstance(part, str))
        entry = f"{name} {value}" if value.startswith("{") else f"{name}: {value}"
        for parent in reversed(parents):
            entry = f"{parent} {{ {entry} }}"
        self._insert(span, entry)

    def set_parameter(self, key: str, value: str) -> None:
        entries = _read_spans(self.text).all("parameters")
        # Of two entries with one key, the later one counts.
        for index, entry in reversed(list(enumerate(entries))):
            if any(self._value(each).strip("\"'") == key for each in entry.all("key")):
                self.set(("parameters", index, "value", "string_value"), f'"{value}"')
                return
        entry_text = f'{{ key: "{key}" value {{ string_value: "{value}" }} }}'
        self.set(("parameters", len(entries)), entry_text)

    def remove(self, *path: str | int) -> None:
        """Remove every value of a field, and its lines if nothing else stands on them."""
        while self.has(*path):
            span = self._descend(path)[0]
            start, end = span.start, span.end
            line_start = self.text.rfind("\n", 0, start) + 1
            rest = re.compile(r"[ \t]*(\r?\n|\Z)?").match(self.text, end)
            assert rest is not None
            if rest[1] is None:
                end = rest.end()
            elif self.text[line_start:start].strip(" \t"):
                start = len(self.text[:start].rstrip(" \t"))
            else:
                start, end = line_start, rest.end()
            self._splice(start, end, "")

    def _descend(self, path: EditPath) -> tuple[_FieldSpan, EditPath]:
        """Return the deepest field of a path that exists, and the rest of the path."""
        span = _read_spans(self.text)
        while path:
            index = path[1] if len(path) > 1 and isinstance(path[1], int) else None
            found = span.all(str(path[0]))
            if len(found) <= (index or 0):
                break
            # A field that is not repeated may be written twice if its first value was 0.
            span, path = (found[-1], path[1:]) if index is None else (found[index], path[2:])
        return span, path

    def _insert(self, parent: _FieldSpan, entry: str) -> None:
        text, newline = self.text, self._newline
        if not parent.name:
            gap = newline if text.lstrip("\ufeff") and not text.endswith("\n") else ""
            self.text += f"{gap}{entry}{newline}"
            return
        closer = parent.value_end - 1
        line_start = text.rfind("\n", 0, closer) + 1
        before_closer = text[line_start:closer]
        if before_closer.strip():
            gap = "" if before_closer[-1].isspace() else " "
            self._splice(closer, closer, f"{gap}{entry} ")
            return
        indents = (text[text.rfind("\n", 0, c.start) + 1 : c.start] for c in parent.children)
        indent = next((each for each in indents if not each.strip()), f"{before_closer}  ")
        self._splice(line_start, line_start, f"{indent}{entry}{newline}")

    def _splice(self, start: int, end: int, new: str) -> None:
        self.text = self.text[:start] + new + self.text[end:]

    def _value(self, span: _FieldSpan) -> str:
        return self.text[span.value_start : span.value_end]


def _read_spans(text: str) -> _FieldSpan:
    """Find every field of a config. The result stands for the file, and has no name."""
    line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
    # The tokens are reversed, so that taking the next one is a pop. Each has its offset.
    tokens = [(t.text, line_starts[t.line - 1] + t.column - 1) for t in reversed(tokenize(text))]
    end = 0

    def take() -> tuple[str, int]:
        nonlocal end
        word, start = tokens.pop()
        end = start + len(word)
        return word, start

    def accept(*marks: str) -> bool:
        return tokens[-1][0] in marks and bool(take())

    def read_value(name: str) -> _FieldSpan:
        word, start = take()
        span = _FieldSpan(name, value_start=start)
        if word in CLOSERS:
            span.children = read_fields(CLOSERS[word])
        elif word == "-":
            take()
        while word[0] in "\"'" and tokens[-1][0][:1] in ("'", '"'):  # Adjacent strings are one.
            take()
        span.value_end = end
        return span

    def read_fields(closer: str) -> list[_FieldSpan]:
        spans = []
        while not accept(closer):
            name, start = take()
            accept(":")
            values = []
            if accept("["):
                while not accept("]"):
                    values.append(read_value(name))
                    accept(",")
            else:
                values.append(read_value(name))
            accept(",", ";")
            for span in values:
                span.start, span.end = start, end
            spans += values
        return spans

    return _FieldSpan("", children=read_fields(""))
