"""Reads a policy from TOML, and refuses a bad one with the key and the fix."""

import re
import tomllib
from collections.abc import Collection
from dataclasses import asdict, fields, is_dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import xxhash

from loopwarden.model.errors import BadPolicy, quoted, suggestion
from loopwarden.model.jsontext import from_text
from loopwarden.model.text import decode
from loopwarden.model.verdict import SEVERITY
from loopwarden.policy.schema import (
    BUILT_IN_BUDGETS,
    Budget,
    Mode,
    Policy,
    Price,
    Rule,
    Settings,
    Tool,
)
from loopwarden.policy.values import read_value

Table = dict[str, Any]

SECTIONS: dict[str, Any] = {f.name: f.type for f in fields(Settings) if is_dataclass(f.type)}
NAMED_SECTIONS: dict[str, Any] = {"budgets": Budget, "prices": Price, "tools": Tool}
_ALL_SECTIONS = [*SECTIONS, *NAMED_SECTIONS]
WHOLE_TEXT = "#:whole-policy "
"""Starts the comment in which `wire` puts a policy that 0.1.0 could not read."""
_TYPOGRAPHY = str.maketrans("“”„‘’\xa0", '"""\'\' ', "\u200b\ufeff\x1a")
_THRESHOLD_ORDERS = (
    ("warn_after", "block_after", "kill_after"),
    ("warn_alive", "kill_alive"),
    ("warn_depth", "kill_depth"),
    ("warn_flat", "kill_flat"),
)
_WIDER_LIMITS = {"warn_alive": "warn_flat", "kill_alive": "kill_flat", "kill_depth": "kill_descent"}
"""Whoever limits sub-agents means those that look healthy too, unless they say."""


def load_policy(path: Path | str | None) -> Policy:
    """The defaults if `path` is None."""
    if path is None:
        return parse_policy("")
    try:
        return parse_policy(decode(Path(path).read_bytes()))
    except OSError as error:
        raise BadPolicy(f"can't read the policy {path}: {error.strerror}") from None
    except BadPolicy as error:
        raise BadPolicy(f"{path}: {error}") from None


def parse_policy(text: str) -> Policy:
    if text.startswith(WHOLE_TEXT):
        text = str(from_text(text.partition("\n")[0].removeprefix(WHOLE_TEXT)))
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    text, document = _read_toml(text)
    document = _known_keys(document, ["mode", "fleets", *_ALL_SECTIONS], "")
    fleet_tables = _table(document.pop("fleets", {}), "fleets")
    top = _read_layer(document, "")
    layers = {}
    for name, table in fleet_tables.items():
        path = f"fleets.{name}."
        if "/" in name:
            raise BadPolicy(f"{path[:-1]}: a fleet's name can't have a '/'")
        layers[name] = _read_layer(_known_keys(table, ["mode", *_ALL_SECTIONS], path), path)
    base = _layered(top, {}, "")
    fleets = {name: _layered(top, layer, f"fleets.{name}.") for name, layer in layers.items()}
    meaning = repr(_sorted([top, layers]))
    return Policy(text, xxhash.xxh3_64_hexdigest(meaning.encode())[:12], base, fleets)


def _read_toml(text: str) -> tuple[str, Table]:
    """The document with its text, repaired if it was pasted from a chat or a word processor."""
    try:
        return text, tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        repaired = re.sub(r"(?m)^```\w*$", "", text.translate(_TYPOGRAPHY))
        if repaired != text:
            return _read_toml(repaired)
        raise BadPolicy(f"not valid TOML: {error}{_toml_fix(text, str(error))}") from None
    except RecursionError:
        raise BadPolicy("not valid TOML: it is nested too deeply") from None
    except ValueError:
        raise BadPolicy("not valid TOML: a number has too many digits") from None


def _toml_fix(text: str, error: str) -> str:
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1 if place else -1]
    if re.search(r"=\s*\d+,\d", line):
        return "; write numbers with a decimal point and no commas"
    if bare := re.search(r"=\s*(\d*[a-zA-Z][\w:]*)\s*(?:#|$)", line):
        is_flag = bare[1].lower() in ("true", "false")
        return f"; write {bare[1].lower()}" if is_flag else f'; write "{bare[1]}", in quotes'
    return ""


def _sorted(value: object) -> object:
    """Order and spelling don't change a policy's version."""
    if isinstance(value, dict):
        return [(name, _sorted(value[name])) for name in sorted(value)]
    if isinstance(value, list):
        return [_sorted(item) for item in value]
    return sorted(value) if isinstance(value, frozenset) else value


def _table(value: object, path: str) -> Table:
    if not isinstance(value, dict):
        raise BadPolicy(f"{path}: must be a section, written [{path}], not {quoted(value)}")
    return value


def key_name(given: str) -> str:
    return re.sub(r"[\s\-]+|(?<=[a-z])(?=[A-Z])", "_", given.strip()).lower()


def _known_keys(value: object, known: Collection[str], path: str) -> Table:
    table = {}
    for given, item in _table(value, path.rstrip(".")).items():
        name = key_name(given)
        if name not in known:
            fix = suggestion(name, known, "the keys here are")
            raise BadPolicy(f"{path}{given}: unknown key; {fix}")
        if name in table:
            raise BadPolicy(f"{path}{given}: is given twice; remove one")
        table[name] = item
    return table


def _read_layer(document: Table, path: str) -> Table:
    """Check the keys and convert the values of the top level, or of one fleet."""
    layer: Table = {}
    for name, value in document.items():
        if name == "mode":
            layer[name] = _read(value, Mode, f"{path}mode")
        elif name in SECTIONS:
            layer[name] = _read_section(value, SECTIONS[name], f"{path}{name}.")
        else:
            layer[name] = {
                item: _read_section(table, NAMED_SECTIONS[name], f"{path}{name}.{item}.")
                for item, table in _table(value, path + name).items()
            }
    return layer


def _read_section(table: object, section: Any, path: str) -> Table:
    kinds = {field.name: field.type for field in fields(section)}
    known = _known_keys(table, kinds, path)
    return {name: _read(value, kinds[name], path + name) for name, value in known.items()}


def _read(value: object, kind: Any, path: str) -> Any:
    try:
        return read_value(value, kind)
    except ValueError as error:
        raise BadPolicy(f"{path}: {error}") from None


def _layered(top: Table, fleet: Table, path: str) -> Settings:
    """Lay a fleet's keys over the top level's, and those over the defaults."""
    sections = {}
    for name, section in SECTIONS.items():
        given = {**top.get(name, {}), **fleet.get(name, {})}
        for limit, wider in _WIDER_LIMITS.items():
            if limit in given:
                given.setdefault(wider, given[limit])
        if issubclass(section, Rule):
            given["mode"] = _mode(fleet.get(name), fleet, top.get(name), top)
        sections[name] = _in_order(section(**given), given, f"{path}{name}.")
    prices = _named("prices", top, fleet)
    for model, given in prices.items():
        if missing := sorted({"input", "output"} - given.keys()):
            raise BadPolicy(f"{path}prices.{model}.{missing[0]}: is missing; write 0 if it's free")
    return Settings(
        mode=_mode(fleet, top),
        budgets=_budgets(top, fleet, sections["cost_overrun"], path),
        own_budgets=frozenset(fleet.get("budgets", ())),
        prices={name: Price(**given) for name, given in prices.items()},
        tools={name: Tool(**given) for name, given in _named("tools", top, fleet).items()},
        **sections,
    )


def _mode(*tables: Table | None) -> Any:
    return next((table["mode"] for table in tables if table and "mode" in table), "enforce")


def _named(section: str, top: Table, fleet: Table) -> dict[str, Table]:
    upper, lower = top.get(section, {}), fleet.get(section, {})
    return {name: {**upper.get(name, {}), **lower.get(name, {})} for name in {**upper, **lower}}


def _in_order(section: Any, given: Table, path: str) -> Any:
    """Raising one threshold carries the later defaults along, so that no kill precedes it."""
    defaults = type(section)()
    for order in _THRESHOLD_ORDERS:
        for first, then in pairwise(name for name in order if hasattr(section, name)):
            if first not in given or getattr(section, first) < getattr(section, then):
                continue
            if then not in given:
                gap = getattr(defaults, then) - getattr(defaults, first)
                given = {**given, then: getattr(section, first) + gap}
                section = replace(section, **{then: given[then]})
            elif getattr(section, first) > getattr(section, then):
                raise BadPolicy(f"{path}{then}: is less than {first}; raise it or lower {first}")
    return section


def _budgets(top: Table, fleet: Table, rule: Rule, path: str) -> dict[str, Budget]:
    budgets = {}
    tables = _named("budgets", top, fleet)
    for name in {**BUILT_IN_BUDGETS, **tables}:
        given = tables.get(name, {})
        where = f"{path}budgets.{name}"
        own = fleet.get("budgets", {}).get(name)
        if name not in BUILT_IN_BUDGETS and (missing := {"per", "limit_usd"} - given.keys()):
            example = 'per = "run"' if "per" in missing else "limit_usd = 5"
            raise BadPolicy(f"{where}: a new budget needs per and limit_usd; add {example}")
        budget = replace(BUILT_IN_BUDGETS.get(name, Budget()), **given)
        if "limit_usd" in given:
            budget = Budget(**asdict(budget))
        kind, colon, label = budget.per.partition(":")
        per = kind.strip().lower() + colon + label.strip()
        if not re.fullmatch(r"run|agent|fleet|global|label:.+", per):
            raise BadPolicy(
                f'{where}.per: must be "run", "agent", "fleet", "global" or "label:NAME", '
                f"not {quoted(budget.per)}"
            )
        if per == "run" and "window" in given:
            raise BadPolicy(f"{where}.window: a budget per run covers the whole run; remove it")
        if per == "global" and own and own.keys() != {"mode"}:
            raise BadPolicy(f'{where}: all fleets share a global budget; use per = "fleet" here')
        shared = top.get("budgets", {}).get(name)
        budgets[name] = replace(
            budget,
            per=per,
            window=None if per == "run" else budget.window,
            mode=_mode(own, fleet.get("cost_overrun"), fleet, shared, top.get("cost_overrun"), top),
            max_action=min(budget.max_action, rule.max_action, key=SEVERITY.__getitem__),
        )
    return budgets
