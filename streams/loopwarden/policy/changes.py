"""What a new policy changes, by what is in force and not by its text."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from loopwarden.policy.description import describe_budget
from loopwarden.policy.listing import values_of
from loopwarden.policy.loading import SECTIONS
from loopwarden.policy.schema import Budget, Policy, Settings
from loopwarden.policy.values import toml_value

_NOT_DESCRIBED = (".warn_at", ".max_action")


class Change(NamedTuple):
    subject: str
    before: str | None
    after: str | None
    consequence: str = ""
    """Said where spend or calls go unchecked that were checked before."""
    fleet: str | None = None


def changes(old: Policy, new: Policy) -> list[Change]:
    """A fleet is named only where it fares otherwise than the fleets with no section."""
    found = list(_between(old.base, new.base))
    for fleet in dict.fromkeys([*old.fleets, *new.fleets]):
        if (fleet in old.fleets) != (fleet in new.fleets):
            sides = ("its own section" if fleet in p.fleets else None for p in (old, new))
            found.append(Change(f"fleet {fleet}", next(sides), next(sides)))
        own = _between(old.for_fleet(fleet), new.for_fleet(fleet))
        found += [change._replace(fleet=fleet) for change in own if change not in found]
    return found


def change_lines(old: Policy, new: Policy) -> list[str]:
    if not (found := changes(old, new)):
        return [f"Nothing changes from policy {old.version}."]
    lines = [f"From policy {old.version} to {new.version}:"]
    for subject, before, after, consequence, fleet in found:
        name = subject if fleet is None else f"fleet {fleet}: {subject}"
        if before is None:
            lines.append(f"  + {name}: {after}")
        elif after is None:
            lines.append(f"  - {name}: was {before}")
        else:
            lines.append(f"  ~ {name}: {before} -> {after}")
        lines += [f"      {consequence}"] if consequence else []
    return lines


def _between(old: Settings, new: Settings) -> Iterator[Change]:
    if old.mode != new.mode:
        lost = "Its rules and budgets will stop nobody." if old.mode == "enforce" else ""
        yield Change("mode", old.mode, new.mode, lost)
    for name in dict.fromkeys([*old.budgets, *new.budgets]):
        yield from _budget(name, old, new)
    for name in SECTIONS:
        for change in _keys(name, getattr(old, name), getattr(new, name)):
            # A rule that follows the mode at the top has no news of its own.
            if change[:3] != (f"{name}.mode", toml_value(old.mode), toml_value(new.mode)):
                yield change
    for section in ("tools", "prices"):
        before, after = getattr(old, section), getattr(new, section)
        for name in dict.fromkeys([*before, *after]):
            blank = type(before.get(name) or after[name])()
            found = _keys(f"{section}.{name}", before.get(name, blank), after.get(name, blank))
            if section == "prices" and (name not in before or name not in after):
                yield Change(f"prices.{name}", _price(before.get(name)), _price(after.get(name)))
            else:
                yield from found


def _budget(name: str, old: Settings, new: Settings) -> Iterator[Change]:
    before, after = old.budgets.get(name), new.budgets.get(name)
    if before == after:
        return
    was, now = (describe_budget(budget) if budget else None for budget in (before, after))
    lost = _loss(before, after) if before and _stops(before) else ""
    found = [Change(f"budget {name}", was, now)] if was != now else []
    if before and after:
        keys = _keys(f"budgets.{name}", before, after)
        found += [c for c in keys if not found or c.subject.endswith(_NOT_DESCRIBED)]
    if found and lost:
        found[0] = found[0]._replace(consequence=f"The budget {name} is DROPPED{lost}.")
    yield from found


def _loss(before: Budget, after: Budget | None) -> str:
    if after is None or not _stops(after):
        return ": it will no longer stop any spend"
    if before.per != after.per:
        return f" per {before.per}, and starts anew per {after.per}"
    if not after.advisory:
        return ""
    if not before.advisory:
        return " for all but its overrides"
    freed = [holder for holder in before.overrides if holder not in after.overrides]
    return f" for {', '.join(freed)}" if freed else ""


def _stops(budget: Budget) -> bool:
    has_limit = not budget.advisory or bool(budget.overrides)
    return has_limit and budget.mode == "enforce" and budget.max_action != "warn"


def _keys(section: str, old: Any, new: Any) -> Iterator[Change]:
    before, after = values_of(old), values_of(new)
    for key, value in after.items():
        if value != before[key]:
            lost = "Its calls will run without a person's grant." * (
                key == "approval" and not value
            )
            yield Change(f"{section}.{key}", toml_value(before[key]), toml_value(value), lost)


def _price(price: object) -> str | None:
    if price is None:
        return None
    return ", ".join(f"{key} = {usd}" for key, usd in values_of(price).items() if usd is not None)
