"""Checking a SQL statement before Polars runs it, since Polars' SQL can read and write files.

It has three ways to a file: a statement such as COPY, a function such as read_csv, and a string
in the place of a table. The first two are refused here. For the third, see `Statement.strings`.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

NO_FILES = "a query can use only the trace's tables, and neither reads nor writes files"

# DROP, TRUNCATE and DELETE act on the query's own view of a table, and leave the trace as it is.
_OPENINGS = {
    *("select", "with", "from", "values", "(", "explain", "show", "describe", "desc"),
    *("drop", "truncate", "delete"),
}
_FILE_FUNCTION = re.compile(r"(read|scan)_\w+")
_TOKEN = re.compile(
    r"""(?P<space> \s+ | --[^\n]* )
    | (?P<comment> /\* )
    | (?P<bits> [xb]'[0-9a-f]*'(?!') )
    | (?P<prefix> e )? (?P<quoted> '(?:[^']|'')*' | "(?:[^"]|"")*" | `(?:[^`]|``)*` )
    | (?P<tag> \$\w*\$ ) (?P<dollar_quoted> .*? ) (?P=tag)
    | (?P<word> \w+ | [^'"`$] )""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")


class Statement(NamedTuple):
    # Without comments, and with plain quoting, so that Polars sees the tokens that were checked.
    text: str
    # Its words and whatever it quotes, in lower case. Each table that it uses is among them.
    words: set[str]
    # Polars takes a string in the place of a table for a file, unless a table has that name.
    strings: set[str]


class _Token(NamedTuple):
    text: str
    # Without quotes. None for white space.
    value: str | None


def checked(sql: str) -> Statement:
    """Raises ValueError, with the cause, for SQL that must not run."""
    tokens = list(_tokens(sql))
    words = [token.value.lower() for token in tokens if token.value is not None]
    # Polars itself refuses a second statement, before it runs the first.
    if not words or words[0] not in _OPENINGS:
        raise ValueError(f"it must be a statement such as SELECT, as {NO_FILES}")
    for position, word in enumerate(words):
        if _FILE_FUNCTION.fullmatch(word) and _is_called(words, position):
            raise ValueError(f"{word} is not allowed: {NO_FILES}")
    strings = {token.value for token in tokens if token.value and token.text[0] == "'"}
    return Statement("".join(token.text for token in tokens), set(words), strings)


def _is_called(words: list[str], position: int) -> bool:
    """Polars 1 goes by the first part of a dotted name, so read_csv.x(...) is a call too."""
    while words[position + 1 : position + 2] == ["."]:
        position += 2
    return words[position + 1 : position + 2] == ["("]


def _tokens(sql: str) -> Iterator[_Token]:
    space = _Token(" ", None)
    position = 0
    while position < len(sql):
        match = _TOKEN.match(sql, position)
        if match is None:
            raise ValueError(f"the {sql[position]} at character {position + 1} is never closed")
        position = _comment_end(sql, position) if match["comment"] else match.end()
        if match["space"] or match["comment"]:
            yield _Token(match[0], None) if match[0].isspace() else space
            continue
        if match["word"]:
            yield _Token(match[0], match[0])
            continue
        # A letter that touches a quote can change where the string ends, as in q'[it's]'.
        if sql[match.start() - 1 : match.start()].strip():
            yield space
        yield _quoted(match)
        if sql[position : position + 1].strip():
            yield space


def _quoted(match: re.Match[str]) -> _Token:
    if match["bits"]:
        return _Token(match[0], match[0])
    if match["tag"]:
        value = match["dollar_quoted"]
        return _Token("'" + value.replace("'", "''") + "'", value)
    text = match["quoted"]
    if match["prefix"] and "\\" in text:
        raise ValueError("E'…' strings cannot have escapes; write the characters themselves")
    return _Token(text, text[1:-1].replace(text[0] * 2, text[0]))


def _comment_end(sql: str, start: int) -> int:
    """Comments nest."""
    depth = 0
    for edge in _COMMENT_EDGE.finditer(sql, start):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    raise ValueError(f"the comment at character {start + 1} is never closed")
