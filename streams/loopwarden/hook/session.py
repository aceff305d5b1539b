"""One invocation: restore the session, judge what is new, answer, and store it again."""

from typing import Any

import msgspec

from loopwarden.detect import RUN_TABLES, Engine, Write, admit, call_hash, fingerprint
from loopwarden.hook import answers
from loopwarden.hook.inputs import HookInput
from loopwarden.hook.store import HookStore
from loopwarden.model.bounded import trim
from loopwarden.model.coverage import Act, covers, names
from loopwarden.model.event import Event
from loopwarden.model.standing import applies, stands_at
from loopwarden.model.traits import traits_of
from loopwarden.model.verdict import Verdict
from loopwarden.policy.adapted import FLEET
from loopwarden.policy.schema import Policy

MAX_TRANSCRIPTS = 2000
MAX_REPORTED = 200
_AFTER_CALLS = ("PostToolUse", "PostToolUseFailure", "PostToolBatch")


class SessionState(msgspec.Struct):
    positions: dict[str, int] = {}
    """How far each transcript has been read."""
    told: list[str] = []
    """The verdicts that were passed on already."""


class Session:
    def __init__(self, store: HookStore, policy: Policy, given: dict[str, Any], now: int) -> None:
        self._store, self._settings, self._now = store, policy.base, now
        self._input = HookInput(given, store.session)
        notes = store.notes()
        self._notes = msgspec.msgpack.decode(notes, type=SessionState) if notes else SessionState()
        self._engine = Engine(policy, isolates_recordings=False)
        self._engine.restore(Write(*stored) for stored in store.state())

    def answer(self) -> answers.HookOutput:
        if self._settings.mode == "off":
            return {}
        self._keep(self._engine.tick(self._now))
        # Spend comes first, so that a new prompt isn't charged for the end of the last turn.
        for event in self._spend():
            self._judge(event)
        for given in self._input.batch or [self._input]:
            events = given.events()
            for event in events if events and self._is_new(given) else ():
                self._judge(event)
        answer: answers.HookOutput = {}
        if self._input.name == "PreToolUse":
            answer = self._before_call()
        elif self._input.name in _AFTER_CALLS:
            answer = self._after_call()
        elif self._input.name == "UserPromptSubmit":
            self._store.prune(self._now)
        self._save()
        return answer

    def _before_call(self) -> answers.HookOutput:
        call = self._input.call(status="refused")
        if stop := self._stop():
            self._is_new(self._input)  # Or its batch would report the refusal as a failure.
            return answers.stop_before_call(stop)
        if block := self._block_on(call):
            if self._is_new(self._input):
                self._judge(call)
            stop = self._stop()
            return answers.stop_before_call(stop) if stop else answers.refuse(block)
        tool = self._settings.tools.get(self._input.tool)
        needs_approval = tool and tool.approval and self._settings.mode == "enforce"
        return answers.ask(self._input.tool) if needs_approval else {}

    def _after_call(self) -> answers.HookOutput:
        if stop := self._stop():
            return answers.stop_after_batch(stop) if self._input.batch else answers.stop(stop)
        heard = self._standing()
        if not self._input.parent:
            # Claude Code tells the parent only that its sub-agent "returned no output".
            heard += [v for v in self._in_session() if v.action == "kill" and v not in heard]
        news = [verdict for verdict in heard if verdict.id not in self._notes.told]
        self._notes.told = [*self._notes.told, *(verdict.id for verdict in news)][-MAX_REPORTED:]
        return answers.advise(self._input.name, news)

    def _stop(self) -> Verdict | None:
        """No hook can refuse a model call, so a block of all spending ends the turn."""
        for verdict in self._standing():
            blocks_all = traits_of(verdict).is_budget or verdict.scope == "agent"
            if verdict.stops and (verdict.action == "kill" or blocks_all):
                return verdict
        return None

    def _block_on(self, call: Event) -> Verdict | None:
        exact = fingerprint(call_hash(call.tool, call.args))
        act = Act("call", call.agent, tool=self._input.tool, subject=exact)
        if block := next((v for v in self._standing() if v.stops and covers(v, act)), None):
            return block
        finding = self._engine.check_call(call, {}, self._now)[1]
        if finding is None:
            return None
        return self._engine.refusal(finding, FLEET, call.run, call.agent, self._now)

    def _in_session(self) -> list[Verdict]:
        me = self._input
        stored = (msgspec.msgpack.decode(raw, type=Verdict) for raw in self._store.verdicts())
        return [
            verdict
            for verdict in stored
            if stands_at(verdict, self._now) and applies(verdict, FLEET, me.session, me.labels)
        ]

    def _standing(self) -> list[Verdict]:
        me = self._input
        return [
            verdict for verdict in self._in_session() if names(verdict, me.agent, me.agent_type)
        ]

    def _spend(self) -> list[Event]:
        path, positions = self._input.transcript, self._notes.positions
        if path is None or not path.is_file():
            return []
        from loopwarden.ingest.formats.claude_spend import read_spend

        final = self._input.begins_turn or self._input.name == "SubagentStop"
        try:
            replies, positions[str(path)] = read_spend(path, positions.pop(str(path), 0), final)
        except OSError:
            return []
        trim(positions, MAX_TRANSCRIPTS)
        return [
            self._own(reply)
            for reply in replies
            if not reply.id or self._store.is_new_reply(reply.id, self._now)
        ]

    def _own(self, reply: Event) -> Event:
        me = self._input
        call = reply
        has_budget = any(budget.mode != "off" for budget in self._settings.budgets.values())
        if not (has_budget or self._engine.may_be_looping(FLEET, me.session, me.agent)):
            # This spares loading the price list.
            call = Event(kind="llm_call", id=reply.id, status=reply.status)
        call.fleet, call.run, call.labels = FLEET, me.session, me.labels
        call.agent, call.agent_type, call.parent = me.agent, me.agent_type, me.parent
        # A resumed session's old replies belong to the budgets of their own day.
        call.ts, call.recorded = reply.ts or self._now, True
        return call

    def _is_new(self, given: HookInput) -> bool:
        return not given.call_id or self._store.is_new_call(given.call_id, self._now)

    def _judge(self, event: Event) -> None:
        self._keep(self._engine.event(admit(event), self._now))

    def _keep(self, verdicts: list[Verdict]) -> None:
        for verdict in verdicts:
            if verdict.action == "lift":
                self._store.lift(verdict.key)
            else:
                raw = msgspec.msgpack.encode(verdict)
                self._store.hold(verdict.id, verdict.run, verdict.expires, raw)

    def _save(self) -> None:
        own = f"{FLEET}/{self._input.session}"
        for write in self._engine.checkpoint():
            self._store.write(write, shared=write.table not in RUN_TABLES or write.key != own)
        self._store.keep_notes(msgspec.msgpack.encode(self._notes), self._now)
