"""Finds a source's `asm` statements, and puts C++ in their place."""

import re
from collections.abc import Iterator

from .ptx import Operand, translated

_COMMENT, _STRING = r"//[^\n]*|/\*.*?\*/", r'"(?:[^"\\\n]|\\.)*"'
_START = re.compile(
    rf"{_COMMENT}|{_STRING}|'\\?.'|(?P<asm>\b(?:asm|__asm|__asm__)\b\s*(?:(?:__)?volatile(?:__)?\s*)?\(?)", re.DOTALL
)
_TOKEN = re.compile(rf"(?P<blank>{_COMMENT}|\s+|\\\n)|{_STRING}|'\\?.'|\w+|.", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


def without_assembly(source: str) -> str:
    """Every line keeps its number."""
    pieces, done = [], 0
    for found in _START.finditer(source):
        if found["asm"] and found.start() >= done:
            if not found["asm"].endswith("("):
                raise RuntimeError("the emulator does not support inline assembly that is not a plain asm(...)")
            sections, end = _sections(source, found.end())
            code = translated(_template(sections[0]), list(_operands(sections[1:3])))
            has_semicolon = source.startswith(";", end)
            line_ends = "".join(re.findall(r"\\?\n", source[found.start() : end]))
            pieces += [source[done : found.start()], code, ";" * has_semicolon, line_ends]
            done = end + has_semicolon
    return "".join([*pieces, source[done:]])


def _sections(source: str, start: int) -> tuple[list[list[str]], int]:
    """What lies between the statement's colons, and its end. All that is in parentheses is one item, on one line."""
    sections, depth = [list[str]()], 0
    for token in _TOKEN.finditer(source, start):
        if depth:
            sections[-1][-1] += " " if token["blank"] else token[0]
        elif token[0] == ")":
            return sections, token.end()
        elif token[0] == ":":
            sections.append([])
        elif not token["blank"] and token[0] != ",":
            sections[-1].append(token[0])
        depth += (token[0] == "(") - (token[0] == ")")
    raise RuntimeError("the source ends within an asm statement")


def _template(items: list[str]) -> str:
    if odd := [item for item in items if item[0] != '"']:
        raise RuntimeError(f"the emulator does not support inline assembly that is made by a macro, as with {odd[0]!r}")
    text = "".join(item[1:-1] for item in items)
    return _ESCAPE.sub(lambda found: {"n": "\n", "t": " ", "\n": ""}.get(found[1], found[1]), text)


def _operands(sections: list[list[str]]) -> Iterator[Operand]:
    for items in sections:
        constraints, expressions = items[::2], items[1::2]
        if [each[0] for each in items] != ['"', "("] * len(expressions):
            raise RuntimeError(f"the emulator does not support the operands {' '.join(items)!r} of inline assembly")
        yield from (Operand(each[1:-1], code) for each, code in zip(constraints, expressions, strict=True))
