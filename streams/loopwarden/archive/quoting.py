"""Values and names as SQL text."""

import re
from collections.abc import Collection, Iterable

_UNSAFE = re.compile(rb"[^A-Za-z0-9_.-]")


def _escaped(text: str) -> str:
    # Spaces too: the client looks for words such as INSERT INTO and LIMIT 0 inside literals.
    raw = text.encode("utf-8", "replace")
    return _UNSAFE.sub(lambda found: b"\\x%02x" % found[0][0], raw).decode()


def literal(text: str) -> str:
    return f"'{_escaped(text)}'"


def identifier(name: str) -> str:
    return f"`{_escaped(name)}`"


def instant(milliseconds: int) -> str:
    return f"fromUnixTimestamp64Milli(toInt64({milliseconds:d}), 'UTC')"


def in_fleets(fleets: Collection[str] | None) -> str:
    """None is every fleet. A verdict for all fleets belongs to no set of them."""
    if fleets is None:
        return "true"
    return f"fleet IN {listed(fleets)}" if fleets else "false"


def all_of(conditions: Iterable[str]) -> str:
    return " AND ".join(conditions) or "true"


def equal(**columns: str | None) -> list[str]:
    """A condition for each column that is given."""
    return [f"{name} = {literal(value)}" for name, value in columns.items() if value is not None]


def has_label(name: str, value: str | None) -> str:
    """With no `value`, any will do."""
    has_name = f"mapContains(labels, {literal(name)})"
    return (
        has_name if value is None else f"{has_name} AND labels[{literal(name)}] = {literal(value)}"
    )


def listed(values: Iterable[str]) -> str:
    return f"({', '.join(map(literal, sorted(values))) or 'NULL'})"


def numbers(values: Iterable[int]) -> str:
    return f"({','.join(map(str, set(values))) or 'NULL'})"


def names(columns: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in columns)
