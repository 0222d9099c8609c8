"""Write the page's TypeScript types from the Python ones in views/report/payload.py.

Usage: python scripts/generate_page_types.py
"""

from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from stepstats.views.report.payload import Report

TARGET = Path(__file__).resolve().parents[1] / "web" / "src" / "data.ts"
HEADER = (
    "// Generated from views/report/payload.py by scripts/generate_page_types.py. Do not edit.\n"
)
PLAIN = {str: "string", int: "number", float: "number", bool: "boolean", NoneType: "null"}


def typescript(root=Report):
    """An interface for the TypedDict `root`, and for each that it refers to."""
    records, blocks = [root], [HEADER]
    # `type_name` adds to the list while this goes through it.
    for record in records:
        fields = get_type_hints(record).items()
        body = "".join(f"  {name}: {type_name(hint, records)};\n" for name, hint in fields)
        blocks.append(f"{comment(record)}export interface {record.__name__} {{\n{body}}}\n")
    return "\n".join(blocks)


def type_name(hint, records):
    origin, inner = get_origin(hint), get_args(hint)
    if hint in PLAIN:
        return PLAIN[hint]
    if is_typeddict(hint):
        if hint not in records:
            if any(record.__name__ == hint.__name__ for record in records):
                raise TypeError(f"two of the page's types are named {hint.__name__}")
            records.append(hint)
        return hint.__name__
    if origin is Literal:
        return " | ".join(f'"{value}"' for value in inner)
    if origin in (Union, UnionType):
        return " | ".join(type_name(member, records) for member in inner)
    if origin is list:
        item = type_name(inner[0], records)
        return f"({item})[]" if " | " in item else f"{item}[]"
    if origin is dict and inner[0] is str:
        return f"Record<string, {type_name(inner[1], records)}>"
    raise TypeError(f"the page cannot be given a {hint}")


def comment(record):
    text = " ".join((record.__doc__ or "").split())
    return f"/** {text} */\n" if text else ""


if __name__ == "__main__":
    TARGET.write_text(typescript(), "utf-8")
