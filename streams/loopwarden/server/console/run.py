"""A run's page, and one event's."""

from collections.abc import Mapping
from typing import NamedTuple

from loopwarden.archive.incidents import Incident, group_incidents
from loopwarden.archive.run_list import RunSummary, run_summary
from loopwarden.archive.shared_stops import shared_stops
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import HttpError, quoted
from loopwarden.model.event import ArchivedEvent
from loopwarden.model.verdict import SEVERITY, Verdict
from loopwarden.replay.diagram import diagram
from loopwarden.replay.lanes import Lanes
from loopwarden.replay.placing import counted_steps, place
from loopwarden.replay.timeline import LONGEST_ROUND, fold
from loopwarden.server.console.approvals import waiting
from loopwarden.server.console.drawings import draw_states
from loopwarden.server.console.parameters import number, required
from loopwarden.server.console.reads import Reads, Unavailable, attempt, optional
from loopwarden.server.console.window import END, is_step, window_of

MAX_EVENTS = 20_000
OFFSETS_AFTER = MAX_EVENTS // 10


class StoredRun(NamedTuple):
    events: list[ArchivedEvent]
    summary: RunSummary | None
    """None if all that is known of the run is what people did to it."""
    verdicts: list[Verdict]


def run_page(reads: Reads, asked: Mapping[str, str]) -> dict[str, object]:
    """With no archive to read, it still shows what stands and waits, and can kill the run."""
    fleet, run = asked.get("fleet", "default"), required(asked, "run")
    standing = optional(lambda: reads.standing(fleet, run) if reads.sees(fleet) else []) or []
    stored = attempt(lambda: _stored(reads, fleet, run, asked))
    known = StoredRun([], None, []) if isinstance(stored, Unavailable) else stored
    acked = {item.event.ref for item in known.events if item.event.kind == "ack"}
    own = [v for v in standing if v.run == run or v.id in acked or _kills_fleet(v, known)]
    by_id = {verdict.id: verdict for verdict in (*known.verdicts, *own)}
    recent = reads.recent_verdicts({verdict.incident for verdict in by_id.values()})
    lifts = {v.id: v for v in recent if v.action == "lift" and v.ref in by_id}
    verdicts = list((by_id | lifts).values())
    incidents = sorted(group_incidents(verdicts, (), now_ms()), key=_weight, reverse=True)
    page: dict[str, object] = {
        "fleet": fleet,
        "run": run,
        "stored": stored,
        "summary": known.summary,
        "incidents": incidents,
        "kill": next((i for i in incidents if i.action == "kill" and not i.shadow), None),
        "to_lift": next((v for v in own if (v.action, v.scope) == ("kill", "run")), None),
        "approvals": attempt(lambda: waiting(reads, fleet, run)),
    }
    return page | _steps(known, verdicts, asked) if known.events else page


def _stored(reads: Reads, fleet: str, run: str, asked: Mapping[str, str]) -> StoredRun:
    at = None if asked.get("near") == END else asked.get("at"), number(asked, "attempt")
    events = events_around(reads, fleet, run, *at)
    if not events or (at[0] and "near" not in asked and not any(is_step(e, *at) for e in events)):
        reads.catch_up()
        events = events_around(reads, fleet, run, *at)
    if not events:
        raise HttpError(
            404,
            f"the archive has no run {quoted(run)} in the fleet {quoted(fleet)}; "
            "its events may have passed their retention",
        )
    summary = reads.query(run_summary, fleet, run)
    verdicts = reads.run_verdicts(fleet, run)
    if summary and summary.state != "recording":
        acked = {item.event.ref or "" for item in events if item.event.kind == "ack"}
        until = now_ms() if summary.state == "live" else summary.last_heard
        began = min(item.arrival for item in events)
        verdicts += reads.query(shared_stops, fleet, acked, began, until)
    return StoredRun(events, summary, verdicts)


def _kills_fleet(verdict: Verdict, known: StoredRun) -> bool:
    """A run that was over by then was not killed with its fleet."""
    is_live = known.summary is None or known.summary.state == "live"
    return is_live and (verdict.action, verdict.scope) == ("kill", "fleet")


def _weight(incident: Incident) -> tuple[bool, int, bool, bool]:
    stops_all = incident.scope != "agent"
    return not incident.shadow, SEVERITY[incident.action], not incident.lifted, stops_all


def _steps(run: StoredRun, verdicts: list[Verdict], asked: Mapping[str, str]) -> dict[str, object]:
    events, placed = run.events, place(run.events, verdicts)
    folds = fold(events, verdicts, 0 if "unfold" in asked else LONGEST_ROUND)
    is_live = run.summary is not None and run.summary.state == "live"
    return {
        "events": events,
        "cut": len(events) == MAX_EVENTS,
        "is_live": is_live,
        "lanes": Lanes(events),
        "placed": placed,
        "actions_by_id": {verdict.id: verdict.action for verdict in verdicts},
        "counted": counted_steps(events, verdicts),
        "states": draw_states(diagram(events, verdicts)),
        "window": window_of(events, folds, placed, asked, is_live),
    }


def event_page(reads: Reads, asked: Mapping[str, str]) -> dict[str, object]:
    event = required(asked, "id")
    fleet, run = asked.get("fleet", "default"), required(asked, "run")
    item = reads.event(fleet, run, event, number(asked, "attempt"))
    if item is None:
        raise HttpError(404, f"the archive has no event {quoted(event)} in that run")
    return {"item": item}


def events_around(
    reads: Reads, fleet: str, run: str, event: str | None, attempt: int | None
) -> list[ArchivedEvent]:
    """The whole run; or of a very long one, its latest part, or the part with that event."""
    events = reads.outline(fleet, run, MAX_EVENTS)
    if len(events) < MAX_EVENTS or event is None:
        return events
    if any(is_step(item, event, attempt) for item in events[OFFSETS_AFTER:]):
        return events
    wanted = reads.event(fleet, run, event, attempt)
    if wanted is None:
        return events
    return reads.outline(fleet, run, MAX_EVENTS, wanted.offset + OFFSETS_AFTER)
