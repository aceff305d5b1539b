"""One agent's chat with a model, reported to the guard as it goes by."""

import time
from contextlib import suppress

from loopwarden.gateway.edits import REFUSAL, REFUSED_TOOL
from loopwarden.gateway.runs import HeldRun
from loopwarden.gateway.store import Record
from loopwarden.guard.calls import ToolCall
from loopwarden.guard.errors import Blocked, Killed
from loopwarden.guard.run import Agent
from loopwarden.guard.values import as_text
from loopwarden.model.clock import now_ms
from loopwarden.model.event import USER, Event
from loopwarden.model.standing import ends_at
from loopwarden.model.times import DAY
from loopwarden.model.traits import traits_of
from loopwarden.wire.clients import ClientHints, plain_args, plain_result
from loopwarden.wire.history import Round, digest, paired
from loopwarden.wire.loose import Fields
from loopwarden.wire.senders import HARNESS, as_advice, machine_behind
from loopwarden.wire.turns import Result, ToolRequest, reads_as_error

MAX_PROMPT = 4000
"""Characters that are reported. The rules would take longer over a document than all the rest."""


def _shortened(text: str) -> str | None:
    if len(text) > MAX_PROMPT:
        text = f"{text[: MAX_PROMPT // 2]}\n[… {digest([text])} …]\n{text[-MAX_PROMPT // 2 :]}"
    return as_text(text)


class LiveConversation:
    def __init__(self, record: Record, held: HeldRun) -> None:
        self.record, self.held = record, held
        self.open: list[tuple[ToolRequest, ToolCall]] = []
        """The calls that the client is running."""
        self.has_calls = False
        """The last reply's calls went through this object, so history has nothing to add."""
        self.has_gap = False
        """The guard has not heard of the last reply, which another process relayed."""
        self.marks_failures = False
        """Its client is one of those that are known to."""
        self.requests = 0
        """In flight."""
        self.used = time.monotonic()
        self.input_tokens = self.cached_tokens = 0
        """What the next request begins with, by the last reply's usage."""
        self.inherited = record.stop
        self._notes: list[str] = []
        self._last_words = ""

    @property
    def agent(self) -> Agent:
        record = self.record
        return self.held.run.agent(record.agent, agent_type=record.agent_type, parent=record.parent)

    def count_tokens(self, usage: Fields) -> None:
        sent, written, read, cached = (
            count if isinstance(count := usage.get(f"{unit}_tokens"), int) else 0
            for unit in ("input", "output", "cache_read", "cache_write")
        )
        self.input_tokens, self.cached_tokens = sent + written, min(read + cached, sent)

    def find_stop(self) -> str | None:
        """Why it is killed, which goes into the record: a guard forgets its kills at a restart."""
        if kill := self.agent.find_kill():
            self.record.stop = kill.reason, ends_at(kill) or now_ms() + DAY
            self.record.is_spent = traits_of(kill).is_budget
            return kill.reason
        stands = self.inherited is not None and now_ms() < self.inherited[1]
        self.record.stop = self.inherited if stands else None
        return self.record.stop[0] if self.record.stop else None

    def take_results(self, results: list[Result]) -> None:
        """Those of the open calls. A call that has none was not run."""
        calls, self.open = self.open, []
        for (request, call), index in zip(
            calls, paired([c for c, _ in calls], results), strict=True
        ):
            if index is None:
                call.abandon()
            elif (result := self._read(results[index])).failed:
                call.end(error=result.text or "failed")
            elif result.text is None:
                call.end()
            else:
                call.end(result.text)
            self._note_block(request)

    def replay(self, one: Round, is_counted: bool) -> None:
        """A round whose calls didn't pass here. `is_counted`: its model call was reported."""
        agent, calls, results = self.agent, one.calls, one.results
        if calls and not is_counted:
            agent.record(Event(kind="llm_call"))  # Or the calls would count as one try.
        for call, index in zip(calls, paired(calls, results), strict=True):
            settings = agent.judge.settings.tools.get(call.tool)
            # Its grant is not known here, so it would be taken for a call without one.
            if index is None or (settings and settings.approval):
                continue
            if call.tool.startswith(REFUSED_TOOL):  # By a gateway with another store.
                continue
            result, args = self._read(results[index]), plain_args(call.tool, call.args)
            with suppress(Killed):
                if (result.text or "").startswith(REFUSAL):
                    if not is_counted:
                        agent.tool_call(call.tool, args, status="refused")
                elif result.failed:
                    agent.tool_call(call.tool, args, error=result.text or "failed")
                else:
                    agent.tool_call(call.tool, args, result=result.text or "")
            self._note_block(call)

    def _read(self, result: Result) -> Result:
        """A loop by hand returns "Error: ..." with no mark, even where its API has one."""
        plain = plain_result(result)
        is_error = not self.marks_failures and reads_as_error(plain.text or "")
        return plain._replace(failed=True) if is_error else plain

    def _note_block(self, call: ToolRequest) -> None:
        """The model learns of a block before it runs into it."""
        if self.held.run.local.stops:
            block = self.agent.refusal(call.tool, plain_args(call.tool, call.args))
            if block and block.action == "block":
                self._notes.append(block.advice)

    def hear(self, texts: list[str], client: ClientHints, is_routine: bool) -> None:
        """`is_routine`: programs add texts here, so only a known client's are a person's."""
        record, by_sender = self.record, dict[str, list[str]]()
        # After a compaction, Codex sends the person's earlier prompts again.
        is_same_turn, record.turn = client.turn and client.turn == record.turn, client.turn
        for text in texts:
            if (key := digest([text])) in record.heard:
                continue
            record.heard.add(key)
            sender = machine_behind(text) or record.parent or (HARNESS if is_same_turn else USER)
            if sender == USER and not client.marks_machinery:
                sender = HARNESS if is_routine or key == self._last_words else USER
                self._last_words = key
            by_sender.setdefault(sender, []).append(text)
        if USER in by_sender:
            self._begin_turn(client)
        if record.parent:
            with suppress(Killed):
                self.agent.start()
        for sender, said in by_sender.items():
            message = Event(kind="message", to=record.agent, text=_shortened("\n".join(said)))
            self.held.run.agent(sender).record(message)

    def _begin_turn(self, client: ClientHints) -> None:
        """A session's turns are runs, as with the hook. Elsewhere only a loop's kill ends one."""
        held = self.held
        is_stopped = self.find_stop() is not None and not self.record.is_spent
        has_worked = held.has_person or held.run.local.joined
        if not held.is_named and (is_stopped or (client.session and has_worked)):
            held.begin_afresh()
        if not held.is_named and (is_stopped or client.session):
            self.inherited = None
        held.has_person = True

    def say(self, text: str, calls_tools: bool) -> None:
        """Text that comes with calls is a plan; text alone is the answer."""
        with suppress(Killed):
            if text and calls_tools:
                try:
                    self.agent.plan(text)
                except Blocked as block:  # Its calls are judged on their own merits.
                    self._notes.append(str(block))
            elif text:
                self.agent.message(self.record.parent or USER, text)
        if self.record.parent and not calls_tools:
            self.agent.end()

    def advice(self) -> str:
        """What the model has yet to be told, if anything."""
        notes, self._notes = self._notes, []
        return as_advice(notes + [warning.advice for warning in self.agent.warnings()])

    @property
    def is_timed(self) -> bool:
        """It is in a call that the policy gives a time limit, which is for the rules to watch."""
        tools = self.agent.judge.settings.tools
        limits = (tools.get(request.tool) for request, _ in self.open)
        return any(tool and tool.timeout for tool in limits) and not self.agent.find_kill()
