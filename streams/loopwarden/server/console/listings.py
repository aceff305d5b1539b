"""The lists of incidents and of runs."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from loopwarden.archive.incidents import Incident, group_incidents
from loopwarden.archive.run_list import (
    ORDERS,
    STATES,
    VERDICTS,
    RunChoices,
    RunFilter,
    RunSummary,
    list_runs,
    run_choices,
)
from loopwarden.archive.runs import fleet_names
from loopwarden.model.clock import now_ms
from loopwarden.model.traits import RULES
from loopwarden.server.console.parameters import Filters, number
from loopwarden.server.console.reads import Reads, Unavailable, attempt

PAGE_SIZE = 50
MAX_STANDING_LOOKED_UP = 2000


def incidents_page(reads: Reads, asked: Mapping[str, str]) -> dict[str, object]:
    filters, skip = Filters(asked), number(asked, "skip") or 0
    since, until = filters.period()
    rule, label = filters.choice("rule", RULES), filters.label()
    chosen, named = reads.within(asked.get("fleet")), ("agent", "run", "tool")

    def fits(incident: Incident) -> bool:
        return (
            rule in (None, incident.rule)
            and asked.get("run") in (None, incident.run)
            and asked.get("tool") in (None, incident.tool)
            and asked.get("agent") in (None, incident.agent, *incident.agents)
            and (not label or label[0] in incident.labels)
            and (not label or label[1] in (None, incident.labels[label[0]]))
            and (since is None or incident.last_ts >= since)
            and (until is None or incident.first_ts < until)
        )

    def from_archive() -> list[Incident]:
        if "standing" in asked:
            # What stands is the server's to say, as on the overview: the archive may be behind.
            standing = group_incidents(chosen.standing(), (), now_ms())
            return list(filter(fits, _with_history(chosen, standing)))[skip:]
        first = list(filter(fits, chosen.shared_incidents()))
        return first[skip:] + chosen.incidents(
            **{name: asked.get(name) for name in named},
            rule=rule,
            label=label,
            since=since,
            until=until,
            skip=max(skip - len(first), 0),
            limit=PAGE_SIZE + 1,
        )

    read = attempt(lambda: (from_archive(), reads.query(fleet_names)))
    if isinstance(read, Unavailable):
        found = list(filter(fits, group_incidents(chosen.standing(), (), now_ms())))[skip:]
        fleets = sorted({verdict.fleet for verdict in reads.standing() if verdict.fleet})
    else:
        found, fleets = read
    return {
        "incidents": found[:PAGE_SIZE],
        "recordings": set() if isinstance(read, Unavailable) else chosen.recordings(),
        "missing": read if isinstance(read, Unavailable) else None,
        "faults": filters.faults,
        **_paging(fleets, skip, len(found)),
    }


def runs_page(reads: Reads, asked: Mapping[str, str]) -> dict[str, object]:
    filters, skip = Filters(asked), number(asked, "skip") or 0
    order = filters.choice("sort", ORDERS) or "latest"
    since, until = filters.period()
    wanted = RunFilter(
        search=asked.get("search", "").strip(),
        state=filters.choice("state", STATES),
        outcome=asked.get("outcome"),
        agent_type=asked.get("agent_type", "").strip(),
        label=filters.label(),
        verdict=filters.choice("verdict", VERDICTS),
        since=since,
        until=until,
    )
    chosen = reads.within(asked.get("fleet"))
    read = attempt(
        lambda: (
            chosen.query(list_runs, wanted, order, skip, PAGE_SIZE + 1),
            chosen.query(run_choices),
            reads.query(fleet_names),
        )
    )
    found, choices, fleets = (
        ([], RunChoices([], [], []), []) if isinstance(read, Unavailable) else read
    )
    if not found:
        filters.mark_unseen("outcome", wanted.outcome, choices.outcomes)
        filters.mark_unseen("agent_type", wanted.agent_type, choices.agent_types)
        filters.mark_unseen("label", wanted.label and wanted.label[0], choices.labels)
    return {
        "runs": [_of_agents(reads, run) for run in found[:PAGE_SIZE]],
        "missing": read if isinstance(read, Unavailable) else None,
        "order": order,
        "choices": choices._replace(
            agent_types=_agents_among(reads, asked.get("fleet"), choices.agent_types)
        ),
        "faults": filters.faults,
        **_paging(fleets, skip, len(found)),
    }


def _of_agents(reads: Reads, run: RunSummary) -> RunSummary:
    return replace(run, agent_types=_agents_among(reads, run.fleet, run.agent_types))


def _agents_among(reads: Reads, fleet: str | None, names: Sequence[str]) -> list[str]:
    """People and the programs around an agent send events too."""
    others = reads.policy.for_fleet(fleet).agents
    return [name for name in names if name not in others.people | others.machinery]


def _with_history(reads: Reads, standing: Sequence[Incident]) -> list[Incident]:
    """The archive knows their runs' labels, their first verdicts and false alarms."""
    names = [incident.incident for incident in standing[:MAX_STANDING_LOOKED_UP]]
    rows = reads.incidents(among=names, limit=len(names), with_labels=True)
    stored = {found.incident: found for found in rows}
    return [
        known if (known := stored.get(live.incident)) and _agree(known, live) else live
        for live in standing
    ]


def _agree(stored: Incident, live: Incident) -> bool:
    return stored.stands and (stored.action, stored.lifted) == (live.action, False)


def _paging(fleets: list[str], skip: int, found: int) -> dict[str, object]:
    return {
        "fleets": fleets,
        "newer": max(skip - PAGE_SIZE, 0) if skip else None,
        "older": skip + PAGE_SIZE if found > PAGE_SIZE else None,
    }
