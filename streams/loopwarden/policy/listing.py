"""Every key, spelled as the policy file spells it: those in force, or as a template."""

from collections.abc import Collection
from dataclasses import Field, fields
from typing import Any, get_args

from loopwarden.model.times import DAY, HOUR, MINUTE, SECOND
from loopwarden.policy.description import describe_budget
from loopwarden.policy.loading import NAMED_SECTIONS, SECTIONS
from loopwarden.policy.schema import BUILT_IN_BUDGETS, Budget, Duration, Price, Rule, Settings, Tool
from loopwarden.policy.values import toml_value

_UNITS = ((DAY, "d"), (HOUR, "h"), (MINUTE, "m"), (SECOND, "s"), (1, "ms"))
_HEAD = """\
# A loopwarden policy. As it stands it changes nothing: each key shows its default, or an example
# where it says so. Remove the # before a key to set it. `loopwarden policy check FILE` explains
# the result, and `loopwarden policy apply FILE` publishes it.
#
# FIRST set limit_usd in the two budgets below. Until you do, they only warn, and nothing stops
# agents that spend a lot while they make progress.

# mode = "enforce"              # enforce, shadow (record only) or off; rules inherit it
"""
_FLEET = """\
# Example: any section can be set for one fleet.
# [fleets.research]
# mode = "shadow"
# [fleets.research.run_limit]
# max_steps = 50
"""
_EXAMPLES: dict[str, tuple[str, Any]] = {
    "budgets.customer": ("a budget of your own", Budget(per="label:customer", limit_usd=200)),
    'prices."local-llama"': ("a model's price", Price(cache_read=0, cache_write=0)),
    "tools.refund": ("a tool", Tool(approval=True, max_calls=1, key=frozenset({"order"}))),
}


def settings_json(settings: Settings) -> dict[str, Any]:
    named = {
        section: {name: values_of(item) for name, item in getattr(settings, section).items()}
        for section in NAMED_SECTIONS
    }
    sections = {name: values_of(getattr(settings, name)) for name in SECTIONS}
    return {"mode": settings.mode, **sections, **named}


def settings_lines(settings: Settings) -> list[str]:
    """A star marks what differs from its default."""
    lines = [f"Mode: {settings.mode}", "", "Budgets"]
    lines += [f"  {name}: {describe_budget(each)}" for name, each in settings.budgets.items()]
    lines += ["", "Rules and limits (* is not the default)"]
    for name in SECTIONS:
        section = getattr(settings, name)
        mode = f" ({section.mode})" if isinstance(section, Rule) else ""
        lines += [f"  {name}{mode}", *_explained(section)]
    for heading, items in (("Tools", settings.tools), ("Prices", settings.prices)):
        lines += ["", heading] if items else []
        for name, item in items.items():
            lines += [f"  {name}", *_explained(item)]
    return lines


def _explained(section: Any) -> list[str]:
    values, defaults = values_of(section), values_of(type(section)())
    lines = []
    for key in fields(section):
        value = values[key.name]
        changed = value != defaults[key.name]
        if key.name == "mode" or (key.name == "max_action" and value == "kill" and not changed):
            continue
        setting = f"{key.name} = {toml_value(value)}"
        lines.append(f"    {'*' if changed else ' '} {setting:28} {key.metadata['about']}")
    return lines


def values_of(section: Any) -> dict[str, Any]:
    return {key.name: _plain(key, getattr(section, key.name)) for key in fields(section)}


def is_duration(key: Field[Any]) -> bool:
    return Duration in (key.type, *get_args(key.type))


def _plain(key: Field[Any], value: Any) -> Any:
    if is_duration(key) and isinstance(value, int):
        return next(f"{value // size}{unit}" for size, unit in _UNITS if value % size == 0)
    return sorted(value) if isinstance(value, frozenset) else value


def template() -> str:
    """A policy file that shows every key. It is made from the keys, so it can't go stale."""
    parts = [_HEAD]
    for name, budget in BUILT_IN_BUDGETS.items():
        parts.append(f"[budgets.{name}]\n{_keys(budget, ('per',))}")
    parts += [f"[{name}]\n{_keys(section(), ())}" for name, section in SECTIONS.items()]
    for name, (what, example) in _EXAMPLES.items():
        parts.append(f"# Example: {what}.\n# [{name}]\n{_keys(example, ())}")
    return "\n".join([*parts, _FLEET])


def _keys(section: Any, left_out: Collection[str]) -> str:
    values, lines = values_of(section), []
    for key in fields(section):
        value, about = values[key.name], key.metadata["about"]
        if value is None:
            value, about = "1h" if is_duration(key) else 100, f"example, none by default: {about}"
        if key.name not in left_out:
            lines.append(f"# {f'{key.name} = {toml_value(value)}':29} # {about}\n")
    return "".join(lines)
