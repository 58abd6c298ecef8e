"""Parses config.pbtxt into a ModelConfig, the line of each field, and a list of faults.

A bad name or value spoils only itself, so reading goes on. After a fault in the brackets or
quotes, every later complaint would be a guess, so reading stops.
"""

import contextlib
from dataclasses import dataclass
from typing import Any, NoReturn

from .. import schema
from ..schema import Field, FieldPath, Message, ModelConfig
from .scalars import BadLiteralError, literal_value
from .tokens import CLOSERS, Token, tokenize

_MAX_FAULTS = 100
_STRAY_MARK_HINTS = {
    **dict.fromkeys("\u201c\u201d\u201e\u2018\u2019`", 'use plain quotes: "'),
    **dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "use a plain minus sign: -"),
    **dict.fromkeys("()", "lists go in `[ ]`, and groups of fields in `{ }`"),
    "\x00": "save the file as UTF-8 text",
}


@dataclass(frozen=True)
class SyntaxFault:
    """One mistake in a config's text. For a placeholder token, `problem` and `hint` are empty."""

    token: Token
    problem: str
    hint: str
    field: str = ""
    lossy: bool = True  # This says whether the config lacks something because of the mistake.


@dataclass(frozen=True)
class ParsedConfig:
    """As much of a config as could be read, with each field's line and the faults in order."""

    config: ModelConfig
    lines: dict[FieldPath, int]
    faults: list[SyntaxFault]


def parse(text: str) -> ParsedConfig:
    parser = _ConfigParser(tokenize(text))
    config = schema.empty_config()
    with contextlib.suppress(_CannotContinueError):
        parser.read_fields(config, (), opener=None)
    return ParsedConfig(
        config, parser.lines, sorted(parser.faults, key=lambda fault: fault.token[2:])
    )


class _CannotContinueError(Exception):
    """Ends the parse, after the fault that caused it has been recorded."""


class _ConfigParser:
    """A recursive-descent parser, which the config's protobuf descriptors guide."""

    def __init__(self, tokens: list[Token]) -> None:
        self.lines: dict[FieldPath, int] = {}
        self.faults = [
            SyntaxFault(token, f"`{token.text[:2]}` starts no comment", "use `#`", lossy=False)
            for token in tokens
            if token.kind == "foreign_comment"
        ][:_MAX_FAULTS]
        # The tokens are reversed, so that taking the next one is a pop.
        self._remaining = [token for token in reversed(tokens) if token.kind != "foreign_comment"]
        # This is how many more brackets the whole file opens than closes. It only shapes hints.
        self._unclosed = sum(map(_nesting, tokens))

    def read_fields(self, message: Message, path: FieldPath, opener: Token | None) -> None:
        """Read fields until the bracket that closes `opener`, or with no opener until the end."""
        while not (self._accept(CLOSERS[opener.text]) if opener else self._next.kind == "end"):
            name = self._take()
            if name.kind == "placeholder":
                self._placeholder(name, path)
                if self._next.text == ":" or self._next.text in CLOSERS:
                    self._skip_value()
            elif name.kind != "word" or not name.text.isidentifier():
                self._unexpected(name, "a field name", opener)
            elif field := message.DESCRIPTOR.fields_by_name.get(name.text):
                self._read_field(message, field, name, (*path, field.name))
            else:
                self._unknown_field(message, name, path, opener)
            if not self._accept(","):
                self._accept(";")

    def _read_field(self, message: Message, field: Field, name: Token, path: FieldPath) -> None:
        if self._next.text == "=":
            self._fault(self._take(), f"`=` follows {name}", f"write `{name.text}:`", lossy=False)
        elif not self._accept(":") and not field.message_type:
            if self._next.kind not in ("word", "string", "placeholder") and (
                self._next.text not in ("[", "-")
            ):
                self._unexpected(self._next, f"`:` after {name}")
            self._fault(name, f"{name} lacks its colon", f"write `{name.text}:`", lossy=False)
        if not schema.is_repeated(field):
            self._check_unset(message, field, name)
        elif not field.message_type:
            self.lines.setdefault(path, name.line)
        if self._next.text != "[":
            self._read_value(message, field, name, path)
        elif schema.is_repeated(field):
            self._read_list(message, field, path)
        else:
            self._fault(self._next, f"{name} takes one value, not a list", "remove the `[` and `]`")
            self._skip_value()

    def _check_unset(self, message: Message, field: Field, name: Token) -> None:
        if rival := schema.conflicting_field(message, field):
            self._fault(name, f"{name} cannot be set together with `{rival}`", "remove one")
        # protobuf cannot tell a zero from a field that was never set, so Triton allows that one.
        elif message.HasField(field.name) if field.has_presence else getattr(message, field.name):
            self._fault(name, f"{name} is set twice", "keep one of them")

    def _read_list(self, message: Message, field: Field, path: FieldPath) -> None:
        opener = self._take()
        while not self._accept("]"):
            self._read_value(message, field, self._next, path)
            after = self._next
            if self._accept(","):
                if self._next.text == "]":
                    self._fault(after, "a list ends in a comma", "remove the comma", lossy=False)
            elif after.text in ("{", "<") or after.text.lstrip("-")[:1] in "0123456789$":
                if after.kind == "end":
                    self._unexpected(after, "`]`", opener)
                hint = "put a comma between the items"
                self._fault(after, f"a comma is missing before {after}", hint, lossy=False)
            elif after.text != "]":
                self._unexpected(after, "`,` or `]`", opener)

    def _read_value(self, message: Message, field: Field, start: Token, path: FieldPath) -> None:
        target = getattr(message, field.name)
        if self._next.kind == "placeholder":
            self._placeholder(self._take(), path)
        elif schema.is_map(field):
            self._read_entry(target, field, start, path)
        elif field.message_type:
            if schema.is_repeated(field):
                path, target = (*path, len(target)), target.add()
            self.lines[path] = start.line
            self._read_message(target, field, path)
        elif (value := self._read_scalar(field, path)) is not None:
            if schema.is_repeated(field):
                path = (*path, len(target))
                target.append(value)
            else:
                setattr(message, field.name, value)
            self.lines[path] = start.line

    def _read_message(self, message: Message, field: Field, path: FieldPath) -> None:
        if self._next.text in ("{", "<"):
            message.SetInParent()
            self.read_fields(message, path, opener=self._take())
            return
        inner = "".join(f"{known.name}: ... " for known in field.message_type.fields[:2])
        hint = f"write `{field.name} {{ {inner}}}`"
        if self._next.kind not in ("word", "string") or self._remaining[-2].text == ":":
            self._stop(self._next, f"`{field.name}` needs `{{` here, not {self._next}", hint)
        self._fault(self._next, f"`{field.name}` takes fields in braces, not {self._next}", hint)
        self._skip_value()

    def _read_entry(self, target: Any, field: Field, start: Token, path: FieldPath) -> None:
        """Read one `{ key: ... value: ... }`, and file its lines under its key."""
        entry, outer_lines = target.GetEntryClass()(), self.lines
        self.lines = {}
        try:
            self._read_message(entry, field, path)
        finally:
            entry_lines, self.lines = self.lines, outer_lines
        self.lines[*path, entry.key] = start.line
        for inner, line in entry_lines.items():
            if inner[len(path)] == "value":
                self.lines[*path, entry.key, *inner[len(path) + 1 :]] = line
        if isinstance(entry.value, str):
            target[entry.key] = entry.value
        else:
            target[entry.key].CopyFrom(entry.value)

    def _read_scalar(self, field: Field, path: FieldPath) -> Any:
        literal = [self._take()]
        if literal[0].text == "-" and self._next.kind == "word":
            literal.append(self._take())
        while literal[0].kind == self._next.kind == "string":
            literal.append(self._take())
        if literal[-1].kind not in ("word", "string"):
            self._unexpected(literal[-1], f"a value for `{field.name}`")
        if literal[-1].text.isidentifier() and self._next.text in (":", "{"):
            problem = f"`{field.name}` has no value before the field {literal[-1]}"
            self._stop(literal[-1], problem, "add the value, or the `]` that ends its list")
        if self._next.kind == "placeholder" and _are_adjacent(literal[-1], self._next):
            # The placeholder is part of a word, as in TYPE_${x}.
            self._placeholder(self._take(), path)
            return None
        try:
            return literal_value(literal, field)
        except BadLiteralError as error:
            key = schema.dotted(path)
            if literal[0].text[1:2] == "$" and field.type != field.TYPE_STRING:
                self._placeholder(literal[0]._replace(kind="placeholder"), path)
            else:
                problem, lossy = f"`{key}` {error.problem}", error.meant is None
                self._fault(literal[0], problem, error.hint, key, lossy=lossy)
            if literal[0].kind == "word" and _are_adjacent(literal[-1], self._next):
                self._skip_unquoted_rest(literal[-1])
            return error.meant

    def _skip_unquoted_rest(self, last: Token) -> None:
        """Pass over the rest of an unquoted `my-model` or `/a/path`, which is the same mistake."""
        while _are_adjacent(last, self._next) and (
            self._next.kind == "word" or self._next.text in ("-", "/")
        ):
            last = self._take()

    def _unknown_field(
        self, message: Message, name: Token, path: FieldPath, opener: Token | None
    ) -> None:
        place = f"`{schema.dotted(path)}`" if path else "a model config"
        problem = f"{name} is not a field of {place}"
        if self._unclosed and schema.parents_of(name.text):
            self._stop(name, problem, self._bracket_hint(opener))
        advice = schema.field_advice(name.text, message.DESCRIPTOR)
        # This looks like prose, so more words will follow.
        if self._next.text not in (":", "=", *CLOSERS):
            self._stop(name, problem, f"a comment starts with `#`; if it is a field, {advice}")
        self._fault(name, problem, advice, schema.dotted((*path, name.text)))
        self._skip_value()

    def _skip_value(self) -> None:
        for prefix in ":=-":
            self._accept(prefix)
        if _nesting(self._next) < 0:
            return
        depth = _nesting(self._take())
        while depth > 0 or self._next.kind == "string":
            if self._next.kind == "end":
                raise _CannotContinueError
            depth += _nesting(self._take())

    def _placeholder(self, token: Token, path: FieldPath) -> None:
        self._fault(token, "", "", schema.dotted(path))

    def _unexpected(self, token: Token, wanted: str, opener: Token | None = None) -> NoReturn:
        if token.kind == "open_string":
            self._stop(token, "a string is not closed on its line", "add the closing quote")
        if token.kind == "end" and opener:
            problem = f"{opener} is never closed"
            self._stop(opener, problem, f"add the matching `{CLOSERS[opener.text]}`")
        hint = _STRAY_MARK_HINTS.get(token.text, "a field is `name: value` or `name { ... }`")
        if token.kind == "string" and wanted == "a field name":
            hint = "config.pbtxt is not JSON: field names have no quotes"
        elif self._unclosed and token.text not in _STRAY_MARK_HINTS:
            hint = self._bracket_hint(opener)
        elif token.text == "{" and not opener and not self.lines:
            hint = "config.pbtxt is not JSON: it has no outer braces, and no quotes on field names"
        self._stop(token, f"expected {wanted}, but found {token}", hint)

    def _bracket_hint(self, opener: Token | None) -> str:
        if self._unclosed < 0:
            return "the file closes more brackets than it opens; look at or just before this place"
        if opener is None:
            return "the file opens more brackets than it closes"
        return f"is the `{CLOSERS[opener.text]}` missing for the {opener} of line {opener.line}?"

    def _fault(
        self, token: Token, problem: str, hint: str, field: str = "", *, lossy: bool = True
    ) -> None:
        full = len(self.faults) >= _MAX_FAULTS
        self.faults.append(SyntaxFault(token, problem, hint, field, lossy or full))
        if full:
            raise _CannotContinueError

    def _stop(self, token: Token, problem: str, hint: str) -> NoReturn:
        self._fault(token, problem, hint)
        raise _CannotContinueError

    @property
    def _next(self) -> Token:
        return self._remaining[-1]

    def _take(self) -> Token:
        return self._next if self._next.kind == "end" else self._remaining.pop()

    def _accept(self, mark: str) -> bool:
        found = self._next.text == mark
        if found:
            self._remaining.pop()
        return found


def _nesting(token: Token) -> int:
    """Return 1 for an opening bracket, -1 for a closing one, and otherwise 0."""
    return (token.text in CLOSERS) - (token.text in CLOSERS.values())


def _are_adjacent(first: Token, second: Token) -> bool:
    return (first.line, first.column + len(first.text)) == (second.line, second.column)
