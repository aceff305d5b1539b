"""The first page: what needs a person now, then the trend and the money."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from loopwarden.archive import activity
from loopwarden.archive.incidents import Incident
from loopwarden.archive.run_list import RunName, states_of_judged
from loopwarden.model.clock import now_ms
from loopwarden.model.times import DAY, HOUR, MINUTE, SECOND
from loopwarden.server.console.approvals import waiting
from loopwarden.server.console.budgets import meters
from loopwarden.server.console.parameters import Filters
from loopwarden.server.console.reads import Reads, attempt, optional
from loopwarden.server.console.urgency import RECENT, by_urgency

MAX_STANDING = 8
MAX_OVER = 4
MAX_ACTIONS = 6
OUTCOMES = ("kill", "block", "warn", "shadow")
# Each span, with the width of its bars.
SPANS = {
    "5m": (5 * MINUTE, 10 * SECOND),
    "1h": (HOUR, 2 * MINUTE),
    "24h": (DAY, HOUR),
    "7d": (7 * DAY, 6 * HOUR),
    "30d": (30 * DAY, DAY),
}


class Trend(NamedTuple):
    span: str
    since: int
    width: int
    buckets: int
    tallest: int
    rules: list[tuple[str, int, dict[int, dict[str, int]]]]
    """Each rule, its total, and its incidents by bucket and outcome."""


class StandingSummary(NamedTuple):
    worst: list[Incident]
    total: int
    actions: Counter[str]
    of_recordings: Counter[str]


def overview_page(reads: Reads, asked: Mapping[str, str]) -> dict[str, object]:
    yesterday, filters = now_ms() - DAY, Filters(asked)
    span = filters.choice("since", SPANS)
    recordings = reads.recordings()
    return {
        "standing": attempt(lambda: _standing(reads, recordings)),
        "recordings": recordings,
        "approvals": attempt(lambda: waiting(reads)),
        "manual_shadows": reads.manual_shadows(),
        "mode": reads.services.hub.policy.base.mode,
        "trend": attempt(lambda: _trend(reads, span)),
        "faults": filters.faults,
        "meters": attempt(lambda: meters(reads)),
        "over": attempt(lambda: reads.incidents(since=yesterday, standing=False, limit=MAX_OVER)),
        "latest_actions": attempt(lambda: reads.query(activity.signals, None, MAX_ACTIONS)),
        "spans": SPANS,
    }


def _standing(reads: Reads, recordings: set[RunName]) -> StandingSummary:
    now = now_ms()
    states = optional(lambda: reads.query(states_of_judged, now - RECENT)) or {}
    found = by_urgency(reads.standing(), states, now)
    actions = Counter(incident.action for incident in found)
    recorded = Counter(i.action for i in found if (i.fleet, i.run) in recordings)
    return StandingSummary(found[:MAX_STANDING], len(found), actions, recorded)


def _trend(reads: Reads, span: str | None) -> Trend:
    now = now_ms()
    if span is None:
        age = now - (reads.query(activity.first_verdict, now - DAY) or 0)
        span = next((s for s in ("5m", "1h") if age < SPANS[s][0] - SPANS[s][1]), "24h")
    length, width = SPANS[span]
    since, buckets = now - now % width + width - length, length // width
    rules: dict[str, dict[int, dict[str, int]]] = defaultdict(dict)
    totals = Counter[str]()
    tallies = [*reads.query(activity.tallies, since, width)]
    shared = (found for found in reads.shared_incidents() if found.first_ts >= since)
    tallies += [(i.rule, i.action, (i.first_ts - since) // width, 1) for i in shared]
    for rule, action, bucket, incidents in tallies:
        bar = rules[rule].setdefault(min(bucket, buckets - 1), dict.fromkeys(OUTCOMES, 0))
        bar[action] += incidents
        totals[rule] += incidents
    tallest = max(
        (sum(bar.values()) for bars in rules.values() for bar in bars.values()), default=1
    )
    ranked = sorted(totals, key=lambda rule: (-totals[rule], rule))
    return Trend(span, since, width, buckets, tallest, [(r, totals[r], rules[r]) for r in ranked])
