"""One tool fails all over a fleet, or one call fails in run after run. No one run shows it."""

import msgspec

from loopwarden.detect.analysis import reading
from loopwarden.detect.digest import UNKNOWN, fingerprint
from loopwarden.detect.findings import MAX_EVIDENCE, Finding, allowed, during, in_shadow, quote
from loopwarden.detect.fleets import FleetRow, Fleets
from loopwarden.detect.notes import CallEnd
from loopwarden.detect.rule import FleetRule, RunRule
from loopwarden.detect.run import LiveRun, Nature, Step
from loopwarden.model.bounded import trim
from loopwarden.model.times import DAY, HOUR
from loopwarden.model.verdict import FAILURE, Evidence, Verdict

MAX_CALLS = 256
MAX_STREAKS = 128
REMEMBER = 8 * DAY
_NAME = "retry_storm"


class ToolFailure(msgspec.Struct, array_like=True, gc=False):
    ts: int
    kind: int
    run: str
    event: str
    agent: str


class ToolState(msgspec.Struct, array_like=True):
    calls: list[int | ToolFailure] = []
    """The latest calls. A success is only its time."""
    streaks: dict[str, list[ToolFailure]] = {}
    """By agent type and call, a failure from each of the runs in a row."""


class ToolRow(FleetRow[ToolState]):
    kind = "tool"
    state_type = ToolState
    evictable = True

    def clear_counts(self, lifted: Verdict) -> None:
        self.state = ToolState()


class RecordedTool(ToolRow):
    kind = "recorded tool"


def judge(run: LiveRun, step: Step) -> None:
    event = step.event
    if not step.judged or not event.tool or event.status == "refused":
        return
    # A tool that reports a failing test has worked.
    failed = step.nature is Nature.FAILED and not reading(event, step.digest).fails_test
    failure, error = (step.digest.shape, quote(event.error)) if failed else (0, None)
    if failure or not failed:
        origin = run.origin(step.agent, step.id)
        run.outlet.send(CallEnd(run.fleet, origin, event.tool, step.digest.subject, failure, error))


def _take_call(fleets: Fleets, note: CallEnd) -> None:
    origin = note.origin
    kind = RecordedTool if fleets.recording(origin) else ToolRow
    row = fleets.open(kind, f"{origin.fleet}/{note.tool}", REMEMBER)
    if row is None:
        return
    state = row.state
    if len(state.calls) >= MAX_CALLS:
        del state.calls[0]
    if not note.failure:
        state.calls.append(origin.ts)
        if state.streaks:
            state.streaks.pop(f"{origin.agent_type}/{note.subject}", None)
        return
    failure = ToolFailure(origin.ts, note.failure, origin.run, origin.event, origin.agent)
    state.calls.append(failure)
    streak = _extend_streak(fleets, state, note, failure)
    if not fleets.standing(row, origin.ts) and not _judge_share(fleets, row, note):
        _judge_streak(fleets, row, note, streak)


def _extend_streak(
    fleets: Fleets, state: ToolState, note: CallEnd, failure: ToolFailure
) -> list[ToolFailure]:
    if note.subject == UNKNOWN:
        return []
    key = f"{note.origin.agent_type}/{note.subject}"
    streak = state.streaks[key] = state.streaks.pop(key, [])
    if all(earlier.run != failure.run for earlier in streak):
        streak.append(failure)
    trim(streak, fleets.policy.for_fleet(note.origin.fleet).retry_storm.runs_in_a_row)
    trim(state.streaks, MAX_STREAKS)
    return streak


def _judge_share(fleets: Fleets, row: ToolRow, note: CallEnd) -> bool:
    limits, now = fleets.policy.for_fleet(note.origin.fleet).retry_storm, note.origin.ts
    alike = [c for c in row.state.calls if type(c) is ToolFailure and c.kind == note.failure]
    if len(alike) < limits.min_runs:
        return False
    alike = [failure for failure in alike if abs(now - failure.ts) <= limits.window]
    runs = len({failure.run for failure in alike})
    if runs < limits.min_runs:
        return False
    times = (call if isinstance(call, int) else call.ts for call in row.state.calls)
    calls = sum(abs(now - ts) <= limits.window for ts in times)
    if calls < min(limits.min_calls, MAX_CALLS) or len(alike) <= calls * limits.failure_share:
        return False
    reason = (
        f"{note.tool} failed the same way on {len(alike)} of {calls} calls, in {runs} runs"
        f"{during(now - alike[0].ts)}{note.error or ''}."
    )
    _report(fleets, row, note, alike, reason, len(alike) / calls, limits.failure_share)
    return True


def _judge_streak(fleets: Fleets, row: ToolRow, note: CallEnd, streak: list[ToolFailure]) -> None:
    limit = fleets.policy.for_fleet(note.origin.fleet).retry_storm.runs_in_a_row
    if len(streak) >= limit:
        reason = (
            f"The same call of {note.tool} by {note.origin.agent_type} has failed in "
            f"{len(streak)} runs in a row{note.error or ''}."
        )
        _report(fleets, row, note, streak, reason, len(streak), limit)
        streak.clear()


def _report(
    fleets: Fleets,
    row: ToolRow,
    note: CallEnd,
    failures: list[ToolFailure],
    reason: str,
    value: float,
    limit: float,
) -> None:
    origin = note.origin
    rule = fleets.policy.for_fleet(origin.fleet).retry_storm
    blocks = allowed("block", rule) == "block"
    finding = Finding(
        rule=_NAME,
        action="block" if blocks else "warn",
        scope="tool" if blocks else "fleet",
        subject=f"{note.tool}/{origin.run}",
        event=origin.event,
        lasts=rule.window if blocks else HOUR,
        tool=note.tool,
        evidence=[Evidence(failure.run, failure.event) for failure in failures[-MAX_EVIDENCE:]],
        agents=list(dict.fromkeys(failure.agent for failure in failures)),
        value=value,
        limit=limit,
        extra={FAILURE: fingerprint(note.failure)},
        reason=reason,
        advice=f"{note.tool} is failing for other runs too, so trying again won't help. Use "
        "another tool or source, or report that it is unavailable.",
    )
    context = fleets.context(origin, origin.ts, run=False)
    fleets.issue(row, finding, context, in_shadow(rule, _NAME, context))


RULE = RunRule(_NAME, {"tool_call": judge})
FLEET_RULE = FleetRule({CallEnd: _take_call}, (ToolRow, RecordedTool))
