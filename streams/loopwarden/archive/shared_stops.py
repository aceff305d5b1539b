"""The verdicts on many runs that stopped one run, though they don't cite it."""

from collections.abc import Collection

from loopwarden.archive.database import ClickHouse
from loopwarden.archive.quoting import in_fleets, instant, listed, literal
from loopwarden.archive.rows import select_verdicts
from loopwarden.model.standing import ends_at, has_lapsed
from loopwarden.model.verdict import Verdict

MAX_VERDICTS = 1000


def shared_stops(
    database: ClickHouse,
    fleets: Collection[str] | None,
    fleet: str,
    acked: Collection[str],
    since: int,
    until: int,
) -> list[Verdict]:
    """Those that it `acked`, and its fleet's kills that stood while it ran; with their lifts."""
    killed = f"scope = 'fleet' AND fleet = {literal(fleet)} AND action = 'kill'"
    stops = (
        f"SELECT incident FROM verdict_rows WHERE run IS NULL AND {in_fleets(fleets)} "
        f"AND (id IN {listed([*acked][:MAX_VERDICTS])} OR ({killed} AND ts <= {instant(until)}))"
    )
    latest = f"incident IN ({stops}) ORDER BY ts DESC LIMIT {MAX_VERDICTS}"
    found = select_verdicts(database, latest)[::-1]
    lifted = {verdict.ref: verdict.ts for verdict in found if verdict.action == "lift"}
    ids = {
        verdict.id
        for verdict in found
        if verdict.id in acked
        or (
            verdict.action == "kill"
            and not has_lapsed(lifted.get(verdict.id, ends_at(verdict)), since)
        )
    }
    return [verdict for verdict in found if verdict.key in ids]
