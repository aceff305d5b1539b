"""Each thing that a person can do. A `HttpError` means that nothing was done."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from uuid import uuid4

from fastapi.concurrency import run_in_threadpool
from msgspec.structs import asdict, replace

from loopwarden.archive.store import Archive
from loopwarden.model.actions import Action, Answer, Forget, Kill, Lift, NewPolicy, Release, Shadow
from loopwarden.model.approval import Approval
from loopwarden.model.clock import now_ms
from loopwarden.model.erasure import erased, may_quote
from loopwarden.model.errors import HttpError, quoted
from loopwarden.model.event import DEFAULT
from loopwarden.model.redaction import redact_labels
from loopwarden.model.signing import Signer
from loopwarden.model.standing import issued_at
from loopwarden.model.times import DAY, format_instant, parse_duration, parse_moment
from loopwarden.model.traits import POLICY_RULES, RULES, check_rule, traits_of
from loopwarden.model.verdict import Scope, Verdict
from loopwarden.policy.loading import parse_policy
from loopwarden.policy.manual_shadows import MAX_SHADOWS, active_shadows
from loopwarden.policy.schema import ManualShadow, Policy
from loopwarden.server.access.callers import Caller
from loopwarden.server.archiving import Archiving
from loopwarden.server.backends import Backend
from loopwarden.server.hub import VerdictHub
from loopwarden.server.operators.recorder import Recorder, effect, lift_event, operator_event
from loopwarden.server.operators.sweeper import Sweeper, is_under

LONGEST_MANUAL_SHADOW = 30 * DAY


class LiftResult(NamedTuple):
    lifted: list[Verdict]
    pending: list[Verdict]
    """Their lifts are stored, and no worker has judged them yet."""


class Operators:
    def __init__(
        self, backend: Backend, hub: VerdictHub, signer: Signer, archiving: Archiving | None
    ) -> None:
        self._backend = backend
        self._hub = hub
        self._archiving = archiving
        self._recorder = Recorder(backend, signer)
        self._sweeper = Sweeper(hub, self._recorder)

    def close(self) -> None:
        self._sweeper.close()

    async def kill(self, asked: Kill, who: Caller) -> Verdict | None:
        """None if it is stored, and no worker has judged it yet."""
        who.require(asked.fleet)
        scope = _kill_scope(asked)

        def standing() -> Verdict | None:
            target = ("kill", scope, asked.run, asked.agent)
            found = (
                v for v in self._hub.standing(asked.fleet, asked.run) if traits_of(v).by_person
            )
            return next((v for v in found if (v.action, v.scope, v.run, v.agent) == target), None)

        if earlier := standing():
            return earlier
        if not asked.force:
            await self._check_seen(asked.fleet, asked.run, asked.agent)
        event = operator_event("kill", asked, asked.fleet, asked.run, scope=scope)
        event.to = asked.agent
        await self._recorder.store([event], asked)
        return await effect(standing)

    async def lift(self, asked: Lift, who: Caller) -> LiftResult:
        if asked.fleet:
            who.require(asked.fleet)
        own = [verdict for verdict in self._hub.standing() if who.has(verdict.fleet)]
        chosen = _to_lift(asked, own, now_ms())
        await self._recorder.store([lift_event(verdict, asked) for verdict in chosen], asked)
        return await self._lifted(chosen)

    async def answer(self, approval: str, asked: Answer, who: Caller) -> Approval:
        """It is still `waiting` if the answer is stored and has not been read back yet."""
        waiting = self.approval(approval, who)
        if waiting.status != "waiting":
            raise _too_late(waiting)
        answer = replace(waiting, **asdict(asked), answer=uuid4().hex)
        await self._recorder.store([answer.to_event()], asked)
        await effect(lambda: self.approval(approval, who).status != "waiting")
        outcome = self.approval(approval, who)
        if outcome.answer != answer.answer and outcome.status != "waiting":
            raise _too_late(outcome)
        return replace(outcome, args=waiting.args, text=waiting.text)

    def approval(self, approval: str, who: Caller) -> Approval:
        if (found := self._hub.approval(approval)) and who.has(found.fleet):
            return found
        raise HttpError(404, f"no call waits for approval under the id {quoted(approval)}")

    async def false_alarm(self, incident: str, asked: Action, who: Caller) -> None:
        found = [verdict for verdict in self._hub.standing() if verdict.incident == incident]
        found = found or [v for v in self._hub.recent({incident}) if v.action != "lift"]
        if not found and (archiving := self._archiving):
            # Not on asyncio's few threads, which kills need while the archive hangs.
            await run_in_threadpool(archiving.catch_up)
            found = await run_in_threadpool(archiving.ask, lambda a: a.incident_verdicts(incident))
        if not (found and who.has(found[-1].fleet)):
            hint = "" if self._archiving else "; with no archive, only recent ones are known"
            raise HttpError(404, f"no incident has the id {quoted(incident)}{hint}")
        last = found[-1]
        event = operator_event("false_alarm", asked, last.fleet, last.run, rule=last.rule)
        event.ref = incident
        await self._recorder.store([event], asked)

    async def shadow(self, asked: Shadow, who: Caller) -> tuple[ManualShadow, LiftResult]:
        who.require(asked.fleet)
        shadow = _new_manual_shadow(asked, now_ms())
        policy = self._hub.policy
        if len(active_shadows(policy, now_ms())) >= MAX_SHADOWS:
            raise HttpError(
                409, f"{MAX_SHADOWS} manual shadows are on already; set `mode` in the policy"
            )
        if asked.fleet and not asked.force and asked.fleet not in policy.fleets:
            await self._check_seen(asked.fleet, None, None)
        chosen = [verdict for verdict in self._hub.standing() if is_under(verdict, shadow)]
        with self._sweeper.leaving(chosen):
            await self._set(shadow, "shadow", asked)
            lifts = [lift_event(verdict, asked, brake=True) for verdict in chosen]
            await self._recorder.store(lifts, asked)
        return shadow, await self._lifted(chosen)

    async def release(self, asked: Release, who: Caller) -> ManualShadow:
        who.require(asked.fleet)
        check_rule(asked.rule, POLICY_RULES)
        now = now_ms()
        active = active_shadows(self._hub.policy, now)
        if all((shadow.fleet, shadow.rule) != (asked.fleet, asked.rule) for shadow in active):
            raise HttpError(404, "no manual shadow is on for exactly that fleet and rule")
        await self._set(ended := ManualShadow(asked.fleet, asked.rule, now), "shadow_end", asked)
        return ended

    async def apply_policy(self, asked: NewPolicy) -> Policy:
        policy = await asyncio.to_thread(parse_policy, asked.toml)
        await self._backend.publish(policy)
        event = operator_event("policy", asked, None, None, version=policy.version)
        await self._recorder.store([event], asked)
        await effect(lambda: self._hub.policy.text == policy.text)
        return self._hub.policy

    async def forget(self, asked: Forget, who: Caller) -> int:
        if bool(asked.run) == bool(asked.label):
            raise HttpError(400, "name what to forget: either a `run` or a `label`")
        # A label spans fleets, and a run's name doesn't.
        fleet = asked.fleet or (DEFAULT if asked.run else None)
        labels = _label_spellings(asked.label)
        who.require(fleet)
        runs = await self._erase(asked, fleet, labels)
        # A label's value may itself say who was forgotten.
        what = {"run": asked.run, "label": asked.label and asked.label.partition("=")[0]}
        event = operator_event("forget", asked, fleet, None, erased=what, runs=runs)
        await self._recorder.store([event], asked)
        return runs

    async def _erase(self, asked: Forget, fleet: str | None, labels: list[tuple[str, str]]) -> int:
        """From the archive, the log and the verdicts. Returns how many runs matched."""
        archiving = self._archiving
        runs = {(fleet or DEFAULT, asked.run)} if asked.run else set()
        archived: set[tuple[str, str]] = set()
        if archiving:
            if not await run_in_threadpool(archiving.catch_up):
                raise HttpError(
                    503, "the archive is behind, and would get more of that text; try again"
                )
            spellings: list[tuple[str, str] | None] = [*labels] or [None]
            for label in spellings:
                forget = partial(Archive.forget, fleet=fleet, run=asked.run, label=label)
                archived |= await run_in_threadpool(archiving.ask, forget)
            runs |= archived
        elif labels:
            raise HttpError(
                503, "this server has no archive, in which to find the runs with a label"
            )
        copies = [erased(verdict) for verdict in self._hub.standing() if may_quote(verdict, runs)]
        logged = await self._backend.erase(runs, copies)
        self._hub.forget(runs)
        for copy in copies:
            self._hub.post(copy)
        if not (archived or logged or copies):
            what = f"run {quoted(asked.run)}" if asked.run else "run with that label"
            where = f" in the fleet {quoted(fleet)}" if fleet else ""
            raise HttpError(404, f"the {'archive' if archiving else 'server'} has no {what}{where}")
        return len(runs)

    async def _set(self, shadow: ManualShadow, status: str, asked: Action) -> None:
        await self._backend.publish(shadow)
        target = {"fleet": shadow.fleet, "rule": shadow.rule, "until": format_instant(shadow.until)}
        event = operator_event(status, asked, shadow.fleet, None, brake=target)
        await self._recorder.store([event], asked)
        await effect(lambda: shadow in self._hub.policy.manual_shadows)

    async def _lifted(self, chosen: list[Verdict]) -> LiftResult:
        await effect(lambda: not any(self._hub.stands(verdict.id) for verdict in chosen))
        result = LiftResult([], [])
        for verdict in chosen:
            (result.pending if self._hub.stands(verdict.id) else result.lifted).append(verdict)
        return result

    async def _check_seen(self, fleet: str, run: str | None, agent: str | None) -> None:
        # A verdict that stands is proof enough, and quicker to find.
        for verdict in self._hub.standing(fleet, run):
            if verdict.fleet and run in (None, verdict.run) and agent in (None, verdict.agent):
                return
        if await self._backend.has_seen(fleet, run, agent):
            return
        if agent and not await self._backend.has_seen(fleet, run, None):
            agent = None
        raise _unseen(fleet, run, agent)


def _too_late(approval: Approval) -> HttpError:
    who = f" by {approval.by}" if approval.by else ""
    why = f": {approval.why}" if approval.why else ""
    return HttpError(409, f"that request was already {approval.status}{who}{why}")


def _kill_scope(asked: Kill) -> Scope:
    if asked.all and (asked.run or asked.agent):
        raise HttpError(400, "`all` kills the whole fleet, so it takes no run or agent")
    if not asked.all and not asked.run:
        raise HttpError(400, "name the run to kill, or give `all` for the whole fleet")
    return "fleet" if asked.all else "agent" if asked.agent else "run"


def _unseen(fleet: str, run: str | None, agent: str | None) -> HttpError:
    if agent:
        missing = f"the run {quoted(run)} has no agent {quoted(agent)}"
    elif run:
        missing = f"the fleet {quoted(fleet)} has no recent run {quoted(run)}"
    else:
        missing = f"there are no recent events from a fleet {quoted(fleet)}"
    fix = "name its fleet" if fleet == DEFAULT and run and not agent else "check the names"
    return HttpError(404, f"{missing}; {fix}, or force it")


def _to_lift(asked: Lift, standing: Sequence[Verdict], now: int) -> list[Verdict]:
    if not (asked.verdict or asked.run or asked.rule):
        raise HttpError(400, "name what to lift: a verdict, an incident, a run or a rule")
    if asked.run and not asked.fleet and not asked.verdict:
        fleets = sorted({v.fleet or "" for v in standing if v.run == asked.run})
        if len(fleets) > 1:
            raise HttpError(400, f"name the fleet, since {len(fleets)} have a run of that name")
    check_rule(asked.rule, RULES)
    since = parse_moment(asked.since.removesuffix(" ago"), now) if asked.since else 0
    if since is None:
        raise HttpError(400, f"since: write {quoted(asked.since)} like 90m or 2026-03-02T09:00:00Z")
    chosen = [
        verdict
        for verdict in standing
        if asked.verdict in (None, verdict.id, verdict.incident)
        and asked.fleet in (None, verdict.fleet)
        and asked.run in (None, verdict.run)
        and asked.rule in (None, verdict.rule)
        and issued_at(verdict) >= since
    ]
    if not chosen:
        given = {"id": asked.verdict, "rule": asked.rule, "fleet": asked.fleet, "run": asked.run}
        named = ", ".join(f"{name} {quoted(value)}" for name, value in given.items() if value)
        when = f" since {asked.since}" if asked.since else ""
        raise HttpError(404, f"no verdict stands with {named}{when}")
    return chosen


def _new_manual_shadow(asked: Shadow, now: int) -> ManualShadow:
    if not (asked.fleet or asked.rule):
        raise HttpError(400, "name a fleet, a rule or both to put in shadow")
    check_rule(asked.rule, POLICY_RULES)
    try:
        duration = parse_duration(asked.duration)
    except ValueError as error:
        raise HttpError(400, str(error)) from None
    if not 0 < duration <= LONGEST_MANUAL_SHADOW:
        raise HttpError(400, "a manual shadow lasts more than zero and up to 30 days")
    return ManualShadow(asked.fleet, asked.rule, now + duration)


def _label_spellings(label: str | None) -> list[tuple[str, str]]:
    """One that holds a secret is stored as its pseudonym, or as it was if it is old."""
    if not label:
        return []
    name, equals, value = label.partition("=")
    if not (name and equals):
        raise HttpError(400, "write the label as NAME=VALUE")
    return list({(name, value), *redact_labels({name: value}).items()})
