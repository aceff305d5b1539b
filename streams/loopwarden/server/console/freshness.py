"""Whether a quiet page means a quiet fleet."""

from typing import Literal, NamedTuple

from loopwarden.archive.activity import describe_set_aside, lately_set_aside
from loopwarden.archive.runs import last_arrival
from loopwarden.model.clock import now_ms
from loopwarden.model.times import MINUTE, SECOND, format_duration
from loopwarden.server.archiving import MAX_LAG_SECONDS
from loopwarden.server.console.reads import Reads, Unavailable, attempt

MAX_SILENCE = 15 * MINUTE


class Freshness(NamedTuple):
    level: Literal["live", "quiet", "stale", "down"]
    label: str
    warning: str = ""
    last_arrival: int | None = None


def freshness(reads: Reads) -> Freshness:
    services = reads.services
    if problem := services.backend.problem():
        return Freshness("down", "Not judging", f"Stuck agents are not being stopped: {problem}.")
    if services.backend.gauges().get("unjudged_records"):
        warning = "A rule has failed on some records; the server's log has the cause."
        return Freshness("stale", "Some events unjudged", warning)
    if services.archiving is None:
        return Freshness("live", "Judging, with no archive")
    old = "Verdicts are still enforced, but history and spend here are out of date"
    if problem := services.archiving.problem:
        return Freshness("stale", "Archive failing", f"{old}: {problem}.")
    if (lag := round(services.archiving.behind) * SECOND) > MAX_LAG_SECONDS * SECOND:
        warning = f"{old}: the archive last caught up {format_duration(lag)} ago."
        return Freshness("stale", "Archive behind", warning)
    found = attempt(lambda: (reads.query(last_arrival), reads.query(lately_set_aside)))
    if isinstance(found, Unavailable):
        return Freshness("stale", "Archive failing", f"{old}: {found.cause}.")
    last, set_aside = found
    if last is not None and (silence := now_ms() - last) > MAX_SILENCE:
        warning = (
            f"No event has arrived for {format_duration(silence // MINUTE * MINUTE)}. "
            "If agents are running, their events are not reaching this server."
        )
        return Freshness("stale", "Silent", warning, last)
    if set_aside:
        return Freshness("stale", "Archive incomplete", f"{describe_set_aside(set_aside)}.", last)
    if last is None:
        return Freshness("quiet", "No events yet")
    return Freshness("live", "Live", last_arrival=last)
