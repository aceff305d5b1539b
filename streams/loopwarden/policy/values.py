"""Reads and writes one value of a policy file. Spellings and advice are ours; msgspec checks."""

import re
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import Meta, ValidationError, convert, json

from loopwarden.model.errors import quoted
from loopwarden.model.times import parse_duration
from loopwarden.policy.schema import Duration, Share

MAX_NUMBER = 10**9
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_value(value: object, kind: Any) -> Any:
    """Raises `ValueError` with the fix."""
    origin, options = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        problems = []
        for option in (option for option in options if option is not NoneType):
            try:
                return read_value(value, option)
            except ValueError as error:
                problems.append(str(error))
        raise ValueError("; or else it ".join(problems))
    if origin is dict:
        table = _checked(value, value, dict, "a table such as { validator = 5 }")
        return {name: read_value(item, options[1]) for name, item in table.items()}
    if origin is frozenset:
        items = value if isinstance(value, list) else [value]
        return frozenset(read_value(item, options[0]) for item in items)
    if origin is Literal:
        return _checked(value, _word(value), kind, " or ".join(f'"{one}"' for one in options))
    respell, constrained, wanted = _KINDS[kind]
    return _checked(value, respell(value), constrained, wanted)


def _checked(given: object, respelled: object, kind: Any, wanted: str) -> Any:
    try:
        return convert(respelled, kind)
    except ValidationError:
        raise ValueError(f"must be {wanted}, not {quoted(given)}") from None


def _word(value: object) -> str:
    return str(value).strip().lower()


def _number(value: Any) -> Any:
    """Also in quotes, and with a dollar sign. A whole one becomes an int."""
    if isinstance(value, str) and re.fullmatch(r"\$?\d+(\.\d+)?", value.strip()):
        value = float(value.strip().removeprefix("$"))
    return int(value) if isinstance(value, float) and value >= 1 and value.is_integer() else value


def _share(value: object) -> object:
    if isinstance(value, str) and value.strip().endswith("%"):
        return read_value(value.strip(" %"), float) / 100
    return _number(value)


def _duration(value: object) -> int:
    if not isinstance(value, str):
        raise ValueError(f'needs a unit, in quotes: write "{value}s", "{value}m" or "{value}h"')
    return parse_duration(value)


_Count = Annotated[int, Meta(ge=1, le=MAX_NUMBER)]
_Amount = Annotated[float, Meta(ge=0, le=MAX_NUMBER)]
_Share = Annotated[float, Meta(gt=0, le=1)]
_KINDS: dict[Any, tuple[Callable[[Any], object], Any, str]] = {
    str: (lambda value: value.strip() if isinstance(value, str) else value, str, "text in quotes"),
    bool: (lambda value: _FLAGS.get(_word(value)), bool, "true or false"),
    int: (_number, _Count, f"a whole number, 1 or more and at most {MAX_NUMBER:,}"),
    float: (_number, _Amount, f"a number such as 12 or 0.5, from 0 to {MAX_NUMBER:,}"),
    Share: (_share, _Share, "above 0 and at most 1, as 0.7 is for 70 %"),
    Duration: (_duration, Annotated[int, Meta(gt=0)], "longer than zero"),
}


def toml_value(value: object) -> str:
    """On one line. TOML has no null, so `none` is only for people to read."""
    if isinstance(value, dict):
        pairs = ", ".join(f"{toml_value(name)} = {toml_value(v)}" for name, v in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml_value, value))}]"
    return "none" if value is None else json.encode(value).decode().replace("\x7f", r"\u007f")
