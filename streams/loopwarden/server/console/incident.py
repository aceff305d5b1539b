"""An incident's page: what happened, what came of it, and the proof."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from loopwarden.archive import activity, runs
from loopwarden.archive.accounts import Cutoff, Spenders
from loopwarden.archive.activity import Signal
from loopwarden.archive.incidents import group_incidents, worst_verdict
from loopwarden.archive.obedience import Compliance, compliance
from loopwarden.archive.report.types import BudgetUse
from loopwarden.archive.run_list import RunSummary, run_summary
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import HttpError, quoted
from loopwarden.model.event import DEFAULT, ArchivedEvent
from loopwarden.model.standing import issued_at
from loopwarden.model.traits import traits_of
from loopwarden.model.verdict import Evidence, Verdict
from loopwarden.replay.diagram import diagram
from loopwarden.replay.placing import place
from loopwarden.replay.timeline import Fold, fold
from loopwarden.server.console.budgets import who_spent
from loopwarden.server.console.drawings import Drawing, draw_states, draw_waits
from loopwarden.server.console.obedience import NOT_TOLD, Obedience, obedience, obedience_of_many
from loopwarden.server.console.reads import Reads, Unavailable, attempt, optional
from loopwarden.server.console.run import events_around

MAX_SIGNALS = 200
MAX_SHOWN_VERDICTS = 100
MAX_DEFIANT_RUNS = 20


@dataclass(slots=True)
class ArchivedFacts:
    """What only the archive can tell."""

    obeyed: Obedience
    signals: list[Signal]
    began: int
    evidence: list[Fold]
    compliance: Compliance | None = None
    account: BudgetUse | None = None
    spenders: dict[str, Spenders] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    run: RunSummary | None = None
    recorded: bool = False
    retried: bool = False
    """Another run has the name by now."""
    attempt: int | None = None
    states: Drawing | None = None
    handoff: ArchivedEvent | None = None
    snapshot: ArchivedEvent | None = None
    runs: list[tuple[str, str]] = field(default_factory=list)


def incident_page(reads: Reads, asked: Mapping[str, str]) -> dict[str, object]:
    name = asked["incident"]
    verdicts, standing = _verdicts(reads, name)
    worst = worst_verdict(verdicts)
    findings = attempt(lambda: _findings(reads, worst, verdicts))
    signals = [] if isinstance(findings, Unavailable) else findings.signals
    marked = {signal.ref for signal in signals if signal.status == "false_alarm"}
    log: list[Verdict | Signal] = [*verdicts[-MAX_SHOWN_VERDICTS:]]
    log += [signal for signal in reversed(signals) if signal.status != "lift"]
    return {
        "incident": group_incidents(verdicts, marked, now_ms())[0],
        "worst": worst,
        "standing": standing,
        "findings": findings,
        "measured": _measured(worst),
        "spender": _spender(_costliest(verdicts)),
        "actions_by_id": {verdict.id: verdict.action for verdict in verdicts},
        "waits": draw_waits(worst),
        "log": sorted(log, key=lambda entry: entry.ts),
        "raw": [verdict.to_json() for verdict in verdicts[-MAX_SHOWN_VERDICTS:]],
        "manual_shadows": [s for s in reads.manual_shadows() if s.covers(worst.fleet, worst.rule)],
    }


def _verdicts(reads: Reads, incident: str) -> tuple[list[Verdict], list[Verdict]]:
    """All of them, and those that stand. Either source may be behind, or away."""
    standing = [v for v in optional(reads.standing) or [] if v.incident == incident]
    stored = attempt(lambda: reads.incident_verdicts(incident))
    if not stored:
        reads.catch_up()
        stored = attempt(lambda: reads.incident_verdicts(incident))
    known = [] if isinstance(stored, Unavailable) else stored
    recent = reads.recent_verdicts({incident})
    verdicts = list({verdict.id: verdict for verdict in (*known, *recent, *standing)}.values())
    if any(verdict.action != "lift" for verdict in verdicts):
        return verdicts, standing
    if isinstance(stored, Unavailable):
        raise HttpError(503, f"that incident doesn't stand, and {stored.cause}")
    raise HttpError(404, f"no incident has the id {quoted(incident)}")


def _findings(reads: Reads, worst: Verdict, verdicts: Sequence[Verdict]) -> ArchivedFacts:
    latest, traits = verdicts[-MAX_SHOWN_VERDICTS:], traits_of(worst)
    proofs = {proof for verdict in (*latest, worst) for proof in verdict.evidence}
    given = max(verdict.ts for verdict in verdicts if verdict.action != "lift")
    cited = reads.within(worst.fleet).query(runs.cited, proofs, given)
    refs = {worst.incident, worst.id, *(v.id for v in latest)}
    signals = reads.query(activity.signals, refs, MAX_SIGNALS)
    events, cause = [], None
    if worst.fleet and worst.run:
        proof = Evidence(worst.run, worst.event or "")
        cause = next(iter(reads.within(worst.fleet).query(runs.cited, [proof], worst.ts)), None)
        number = cause.attempt if cause else None
        events = events_around(reads, worst.fleet, worst.run, worst.event, number)
    # A run that is begun afresh is rid of what the rules gave it, but not of a person's verdict.
    own = [e for e in events if not cause or e.attempt == cause.attempt or traits.by_person]
    lift = next((v for v in verdicts if v.action == "lift" and v.ref == worst.id), None)
    times = [item.ts for item in cited] + [verdict.ts for verdict in verdicts]
    stored = reads.incidents(incident=worst.incident, with_labels=True)
    recorded = bool(cited) and all(item.event.recorded for item in cited)
    found = ArchivedFacts(
        obeyed=obedience(worst, lift, [s for s in signals if s.kind == "ack"], own),
        signals=signals,
        began=min(times),
        evidence=fold(cited),
        labels=stored[0].labels if stored else {},
        recorded=recorded,
        runs=list(dict.fromkeys((item.event.fleet, item.event.run) for item in cited)),
    )
    if worst.fleet and worst.run:
        found.run = reads.query(run_summary, worst.fleet, worst.run)
    elif worst.stops and recorded:
        found.obeyed = NOT_TOLD
    elif worst.stops:
        lifted = lift.ts if lift else None
        found.compliance = reads.query(compliance, worst, lifted, MAX_DEFIANT_RUNS)
        found.obeyed = obedience_of_many(worst, found.compliance)
    if own:
        _from_the_run(found, reads, worst, own, proofs)
        found.retried = own[-1].attempt < max(item.attempt for item in events)
        found.attempt = cause.attempt if cause else None
    # In the run `default`, a run's budget counts each agent alone.
    if traits.is_budget and worst.run != DEFAULT:
        found.account = reads.account_of(costliest := _costliest(verdicts), recorded)
        # A recording's verdict is dated by the recording's clock.
        arrived_by = max(item.arrival for item in cited) if recorded else issued_at(costliest)
        own_proof = [
            e for e in cited if Evidence(e.event.run, e.event.id or "") in costliest.evidence
        ]
        last = max(own_proof, key=lambda item: (item.arrival, item.offset), default=None)
        until = Cutoff(arrived_by, last if last and last.event.id == costliest.event else None)
        found.spenders = who_spent(reads, found.account, until) if found.account else {}
    return found


def _costliest(verdicts: Sequence[Verdict]) -> Verdict:
    """The one that gives the incident its `spent_usd`."""
    return max((v for v in verdicts if v.action != "lift"), key=lambda v: v.spent_usd)


def _spender(verdict: Verdict) -> str:
    """Whose spend the verdict's `spent_usd` is."""
    traits = traits_of(verdict)
    if traits.is_budget and verdict.scope != "run":
        return "all that the budget counts"
    if verdict.run is None:
        return "all that the rule counts"
    whole_run = verdict.scope == "run" or traits.finds_cycle
    return "the run" if whole_run or not verdict.agent else verdict.agent


def _from_the_run(
    found: ArchivedFacts,
    reads: Reads,
    worst: Verdict,
    events: Sequence[ArchivedEvent],
    proofs: set[Evidence],
) -> None:
    ((stop, _),) = place(events, [worst])
    cited = {proof.id for proof in proofs if proof.run == worst.run}
    first = next((n for n, item in enumerate(events[:stop]) if item.event.id in cited), stop)
    states = diagram(events, [worst])
    if any(edge.loops for edge in states.edges):
        found.states = draw_states(states)
    if traits_of(worst).about_handoff and events[first].event.kind == "handoff":
        snapshots = [item for item in events[:first] if item.event.kind == "snapshot"]
        found.handoff = _whole(reads, events[first])
        found.snapshot = _whole(reads, snapshots[-1]) if snapshots else None


def _whole(reads: Reads, item: ArchivedEvent) -> ArchivedEvent | None:
    return reads.event(item.event.fleet, item.event.run, item.event.id or "", item.attempt)


def _measured(verdict: Verdict) -> tuple[str, str] | None:
    """The value, and a sentence on the threshold."""
    traits = traits_of(verdict)
    if verdict.value is None or verdict.limit is None:
        return None
    if traits.finds_cycle and not verdict.limit:
        return f"A cycle of {len(verdict.agents)}", "Within one run, a cycle is stopped at once."
    value, limit = traits.spell(verdict.value), traits.spell(verdict.limit)
    if not traits.unit and 0 < verdict.limit < 1:  # No count has such a threshold.
        value, limit = (f"{100 * share:.0f} %" for share in (verdict.value, verdict.limit))
    if traits.about_handoff and verdict.value < verdict.limit:
        return value, f"The threshold is {limit}, or the run's end."
    return value, f"The {'limit' if traits.is_budget else 'threshold'} is {limit}."
