"""Answers a report's questions in SQL."""

from collections.abc import Collection, Mapping, Sequence

from loopwarden.archive.activity import active_since, first_copies
from loopwarden.archive.incidents import Incident
from loopwarden.archive.quoting import in_fleets, instant, literal
from loopwarden.archive.report.ledger import (
    BURN_WINDOW,
    HORIZON,
    BudgetReset,
    Cell,
    KillSpend,
    RecentSpend,
    Since,
)
from loopwarden.archive.report.types import RuleCount
from loopwarden.archive.run_list import JUDGED_RECORDINGS, judged_recordings
from loopwarden.archive.store import Archive
from loopwarden.model.event import DEFAULT
from loopwarden.model.money import to_nanos
from loopwarden.model.traits import BUDGET_RULE

MAX_KILLS = 1_000_000
LATEST_ATTEMPT = """(
    run_key NOT IN (SELECT sipHash64(fleet, run) FROM run_rows WHERE attempt > 0)
    OR (run_key, attempt) IN (
        SELECT sipHash64(fleet, run) AS k, max(r.attempt) FROM run_rows AS r
        WHERE r.attempt > 0 GROUP BY k
    )
)"""


class ArchiveLedger:
    def __init__(self, archive: Archive, fleets: Collection[str] | None) -> None:
        self._archive = archive
        self._rows = archive.database.rows
        self._fleets = fleets
        self._visible = in_fleets(fleets)

    def newest(self, recorded: bool) -> tuple[int, int] | None:
        spend = (
            f"FROM spend_rows WHERE {self._visible} AND charged_usd > 0 AND recorded = {recorded}"
        )
        # By the day first, which is the table's order, so that earlier days stay unread.
        order = "arrival_day DESC, arrival DESC, ts DESC"
        rows = self._rows(f"SELECT arrival, ts {spend} ORDER BY {order} LIMIT 1")
        return (rows[0][0], rows[0][1]) if rows else None

    def rule_counts(self, since: int) -> list[RuleCount]:
        enforced = (f"countIf(NOT shadow AND action = '{a}')" for a in ("warn", "block", "kill"))
        rows = self._rows(
            f"SELECT rule, count(), {', '.join(enforced)}, countIf(shadow), countIf(stands), "
            f"countIf((ifNull(fleet, ''), ifNull(run, '')) IN ({JUDGED_RECORDINGS})) "
            f"FROM episode_rows WHERE {self._visible} AND {active_since(since)} GROUP BY rule"
        )
        return [RuleCount(*row) for row in rows]

    def latest(self, since: int, limit: int) -> list[Incident]:
        return self._archive.incidents(fleets=self._fleets, since=since, limit=limit)

    def recordings(self, incidents: Sequence[Incident]) -> list[str]:
        runs = judged_recordings(self._archive.database, self._fleets)
        return [one.incident for one in incidents if (one.fleet, one.run) in runs]

    def total(self, since: int) -> int:
        rows = self._rows(f"{first_copies('sum(charged_usd)', since)} AND {self._visible}")
        return to_nanos(rows[0][0])

    def cells(self, per: str, starts: Sequence[Since], recorded: bool, limit: int) -> list[Cell]:
        label = per.removeprefix("label:")
        columns = {"fleet": "'all'", "agent": "agent_type", "run": "run"}
        name = columns.get(per, f"labels[{literal(label)}]")
        sums = ", ".join(
            f"sumIf(charged_usd, ts >= {instant(ts)}"
            + (f" AND arrival >= {instant(arrival)})" if arrival else ")")
            for ts, arrival in starts
        )
        read = f"fleet, {name} AS name, shadow_budgets, ts, arrival, charged_usd"
        spend = f"{first_copies(read, min(starts).ts)} AND recorded = {recorded}"
        if per == "run":
            spend += f" AND {LATEST_ATTEMPT} AND run != '{DEFAULT}'"
        # Text or an array among the keys doubles the cost, and a month has millions of rows.
        holder, keys = (name, "fleet") if per == "fleet" else ("name", "fleet, name")
        rows = self._rows(f"""
            SELECT fleet, {holder} AS holder, any(shadow_budgets), [{sums}] AS sums
            FROM ({spend} AND {self._visible} AND name != '' AND charged_usd > 0)
            GROUP BY {keys}, if(empty(shadow_budgets), 0, cityHash64(shadow_budgets))
            ORDER BY sums[1] DESC, fleet, holder LIMIT {limit}""")
        return [
            Cell(fleet, name, tuple(in_shadow), [to_nanos(usd) for usd in sums])
            for fleet, name, in_shadow, sums in rows
        ]

    def spenders(self, since: int, ended_since: int, limit: int) -> list[RecentSpend]:
        start = instant(since)
        lately = f"""spend_rows WHERE arrival_day >= toDate({start}) AND ts >= {start}
            AND charged_usd > 0 AND NOT recorded AND {self._visible}"""
        rows = self._rows(f"""
            SELECT fleet, run, agent_type, labels, (run_key, attempt) IN (
                SELECT run_key, attempt FROM attempt_rows
                WHERE ended AND run_key IN (SELECT run_key FROM {lately})
            ) AS has_ended
            FROM {lately} GROUP BY ALL HAVING NOT has_ended OR max(ts) >= {instant(ended_since)}
            LIMIT {limit}""")
        return [RecentSpend(*row) for row in rows]

    def resets(self, since: int, until: int, limit: int) -> list[BudgetReset]:
        lifts = f"kind = 'operator' AND status = 'lift' AND ts >= {instant(since)}"
        lifts += f" AND arrival < {instant(until)}"
        # What a manual shadow lifts is not forgiven.
        rows = self._rows(f"""
            SELECT v.extra['budget'], v.fleet, coalesce(v.agent_type, v.run, v.value),
                v.shadow, l.arrival
            FROM (
                SELECT id, extra, fleet, agent_type, run, shadow,
                    nullIf(mapValues(labels)[1], '') AS value
                FROM verdict_rows WHERE rule = '{BUDGET_RULE}' AND action != 'lift'
            ) AS v
            INNER JOIN (
                SELECT assumeNotNull(ref) AS lifted, arrival FROM event_rows
                WHERE (fleet, run, id) IN (SELECT fleet, run, id FROM signal_rows WHERE {lifts})
                    AND NOT JSONExtractBool(ifNull(data, ''), 'brake')
            ) AS l ON v.id = l.lifted
            ORDER BY l.arrival DESC LIMIT {limit}""")
        return [BudgetReset(*row) for row in rows]

    def budget_starts(self) -> Mapping[str, int]:
        return self._archive.budget_starts()

    def kills(self, since: int) -> list[KillSpend]:
        # An incident's last enforced kill is its worst verdict, so no other need be read.
        enforced = f"action = 'kill' AND NOT shadow AND {self._visible} AND {active_since(since)}"
        rows = self._rows(f"""
            WITH marked AS (
                SELECT ref FROM signal_rows WHERE kind = 'operator' AND status = 'false_alarm'
            ), worst AS (
                SELECT incident, id, ts, fleet, run, scope, agent, lifted FROM verdicts
                WHERE {enforced} AND incident NOT IN marked
                    AND incident NOT IN (SELECT incident FROM verdict_rows WHERE id IN marked)
                ORDER BY ts DESC, halfMD5(id) DESC LIMIT 1 BY incident
            ), kills AS (
                SELECT sipHash64(assumeNotNull(fleet), assumeNotNull(run)) AS run_key,
                    if(scope = 'agent', ifNull(agent, ''), '') AS victim,
                    toUnixTimestamp64Milli(ts) AS killed,
                    toUnixTimestamp64Milli(greatest(acked, ts)) AS obeyed
                FROM (
                    SELECT * FROM worst WHERE NOT lifted AND fleet IS NOT NULL AND run IS NOT NULL
                    ORDER BY ts, incident LIMIT 1 BY fleet, run
                ) AS k
                INNER JOIN (
                    SELECT ref, min(ts) AS acked FROM signal_rows WHERE kind = 'ack' GROUP BY ref
                ) AS a ON k.id = a.ref
            )
            SELECT max(killed - at),
                sumIf(charged_usd, at <= killed), sumIf(charged_usd, at > killed)
            FROM (
                SELECT run_key, agent, toUnixTimestamp64Milli(ts) AS at, charged_usd
                FROM spend_rows FINAL
                PREWHERE run_key IN (
                    SELECT sipHash64(assumeNotNull(fleet), assumeNotNull(run))
                    FROM verdict_rows WHERE {enforced}
                )
                WHERE charged_usd > 0
            ) AS s
            LEFT SEMI JOIN kills USING (run_key)
            WHERE (victim = '' OR victim = agent)
                AND at BETWEEN killed - {BURN_WINDOW} AND killed + {HORIZON}
            GROUP BY run_key HAVING max(at - obeyed) <= 0 LIMIT {MAX_KILLS}""")
        return [KillSpend(span, to_nanos(before), to_nanos(after)) for span, before, after in rows]
