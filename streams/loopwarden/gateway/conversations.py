"""All the conversations of one guard: which one a request goes on with, and what is new in it."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from itertools import islice, takewhile

from loopwarden.gateway import links
from loopwarden.gateway.conversation import LiveConversation
from loopwarden.gateway.naming import Naming
from loopwarden.gateway.runs import HeldRun
from loopwarden.gateway.scratchpads import Scratchpads
from loopwarden.gateway.store import Record, Store
from loopwarden.guard.guard import Guard
from loopwarden.model.event import MAIN_AGENT
from loopwarden.wire.clients import ClientHints
from loopwarden.wire.history import History, Round, digest
from loopwarden.wire.turns import Result

MAX_LIVE = 10_000
IDLE_SECONDS = 600
"""Less than it takes to be called stalled: a client may be waiting for a person, or be gone."""
REPLAYED_ROUNDS = 3
"""Enough for a block. History has no times, so more could kill an agent that waited properly."""


class ParsedRequest:
    """One request, as far as it tells who is asking."""

    def __init__(
        self, fleet: str, history: History, previous: str, client: ClientHints, naming: Naming
    ) -> None:
        self.history, self.previous, self.client, self.naming = history, previous, client, naming
        names = (naming.caller, naming.run, naming.agent, client.session, client.agent)
        self.scope = digest([fleet, *(name or "" for name in names)])
        last = history.last
        # A session's client may retry with a shorter history.
        depth = "" if client.session else str(last.start)
        self.round_key = digest([previous, *last.marks, depth])
        self.said = last.said
        """The texts that are new."""
        is_single = not (last.end or previous or client.marks_machinery)
        self.prompt = "\n".join(self.said) if is_single else ""
        """All of a request that has no history, unless that is in its text."""


class Conversations:
    """With `run`, all of them belong to the run of that name, which begins now."""

    def __init__(
        self,
        guard: Guard,
        store: Store,
        run: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self.guard, self.store, self._labels = guard, store, dict(labels or {})
        self.lock = threading.RLock()
        self.runs: dict[str, HeldRun] = {}
        self.scratchpads = Scratchpads()
        self.only: HeldRun | None = None
        if run is not None:
            started = guard.run(run, labels=self._labels).start()
            self.only = self.runs[run] = HeldRun(guard, run, started, is_named=True)
        self._live: OrderedDict[str, LiveConversation] = OrderedDict()
        """The longest idle first."""
        self._process, self._is_private = os.urandom(6).hex(), run is not None

    def __len__(self) -> int:
        return len(self._live)

    def scopes(self, scope: str) -> list[str]:
        """Private gateways share a store. Each looks at its own replies, then at the others'."""
        return [digest([scope, self._process]), scope] if self._is_private else [scope]

    def resume(self, asked: ParsedRequest) -> LiveConversation:
        """Reports what is new in the request. Call `release` when it is answered."""
        with self.lock:
            found = self._by_session(asked) if asked.client.session else self._by_link(asked)
            conversation, rounds, is_known, is_awaited = found
            conversation.held.label({**asked.naming.labels, **self._labels})
            self._touch(conversation)
            if is_awaited or not asked.client.is_aside:
                self._report(conversation, asked, rounds, is_known, is_awaited)
            conversation.requests += 1
            return conversation

    def release(self, conversation: LiveConversation) -> None:
        with self.lock:
            conversation.requests -= 1
            self._touch(conversation)

    def _by_session(self, asked: ParsedRequest) -> tuple[LiveConversation, list[Round], bool, bool]:
        last = asked.history.last
        conversation = self._live.get(asked.scope)
        if conversation is None:
            record = self.store.record(asked.scope)
            if record is None or not self._is_ours(record):
                conversation = self._begin(asked, asked.scope, record)
                # Whoever relayed the earlier rounds has reported or judged them.
                is_alone = conversation.agent.judge.buffer is None and not record
                return conversation, self._recent(asked) if is_alone else [last], False, False
            conversation = self._load(record, asked)
        record = conversation.record
        is_known = bool(asked.previous) or record.mark in last.marks
        return conversation, [last], is_known, is_known and record.awaits

    def _by_link(self, asked: ParsedRequest) -> tuple[LiveConversation, list[Round], bool, bool]:
        for key, news in self.scratchpads.continued_by(asked.scope, asked.prompt):
            if (one := self._live.get(key)) and not one.requests:
                is_again = digest([news]) in one.record.heard
                if one.record.awaits or is_again:
                    asked.said = [news]
                    return one, [asked.history.last], True, one.record.awaits
        found = None
        for scope in self.scopes(asked.scope):
            found = found or links.find(self.store, scope, asked.history, asked.previous)
        live = self._live.get(found.link.conversation) if found else None
        record = live.record if live else found and self.store.record(found.link.conversation)
        if found and record and self._is_ours(record):
            # With no ids, a history that is kept short looks the same in each round of a loop.
            is_alike = bool(found.rounds[0].raw_results) and record.mark in found.rounds[0].marks
            is_latest = found.link.number == record.replies or is_alike
            is_awaited = is_latest and record.awaits
            said = {digest([text]) for text in asked.history.last.said}
            is_again = record.answered == asked.round_key and said <= record.heard
            is_free = not (live and live.requests)
            is_stopped = live.find_stop() if live else record.stop
            if asked.client.is_aside:
                return live or self._load(record, asked), [], True, False
            if is_awaited or is_stopped or (is_free and (is_latest or is_again)):
                if is_awaited:
                    self.store.close_link(found.link)
                return live or self._load(record, asked), found.rounds, True, is_awaited
        # What an earlier command was stopped for doesn't count against the one that resumes it.
        is_resumed = record is not None and self._is_private and not self._is_ours(record)
        rounds = [asked.history.last] if is_resumed else self._recent(asked)
        return self._begin(asked, os.urandom(8).hex(), record), rounds, False, False

    def _is_ours(self, record: Record) -> bool:
        """Of an earlier command's conversation only the edits go on, even under the same name."""
        return not self._is_private or record.process == self._process

    @staticmethod
    def _recent(asked: ParsedRequest) -> list[Round]:
        """The rounds since the model last ended its turn."""
        latest = islice(asked.history.latest(), REPLAYED_ROUNDS)
        return list(takewhile(lambda one: one.raw_calls, latest))[::-1] or [asked.history.last]

    def _begin(self, asked: ParsedRequest, key: str, source: Record | None) -> LiveConversation:
        """`source` is the conversation that this one branches from, and whose edits it keeps."""
        client, naming = asked.client, asked.naming
        goes_on = bool(client.session and (asked.history.last.end or client.parent))
        held = self._hold(naming.run or client.session or key, asked, goes_on)
        agent_type = naming.agent or naming.agent_type or client.agent_type or MAIN_AGENT
        agent = naming.agent or client.agent
        if client.parent and naming.agent:
            agent = f"{naming.agent}/{client.agent or held.unused_name(agent_type)}"
        elif not agent:
            agent = agent_type if client.is_aside else held.unused_name(agent_type)
        elif agent == MAIN_AGENT:  # Several sessions may share a named run.
            agent = held.unused_name(agent)
        parent = client.parent if held.is_named or client.session else None
        parent = naming.agent if parent and naming.agent else naming.parent or parent
        record = Record(key, held.name, agent, agent_type, parent, self._process)
        if source:
            record.advice, record.refused = list(source.advice), dict(source.refused)
        return self._add(record, held, asked)

    def _load(self, record: Record, asked: ParsedRequest) -> LiveConversation:
        held = self._hold(record.run, asked, not record.ended)
        held.unused_name(record.agent_type or MAIN_AGENT)
        is_forgotten = record.process != self._process and held.run.judge.buffer is None
        if not (is_forgotten or record.ended):
            record.stop = None  # The guard knows whether it still stands.
        record.process, record.ended = self._process, False
        conversation = self._add(record, held, asked)
        if is_forgotten and not record.stop and not asked.client.is_aside:
            recent = self._recent(asked)
            for one in recent[:-1] if record.awaits else recent:
                conversation.replay(one, False)
            conversation.has_gap = True
        return conversation

    def _hold(self, name: str, asked: ParsedRequest, join: bool) -> HeldRun:
        if held := self.only or self.runs.get(name):
            return held
        labels, is_named = {**asked.naming.labels, **self._labels}, asked.naming.run is not None
        if asked.client.session:
            labels = {"session": asked.client.session, **labels}
        run = self.guard.run(name, labels=labels, join=join or is_named).start()
        held = self.runs[name] = HeldRun(self.guard, name, run, is_named=is_named)
        return held

    def _add(self, record: Record, held: HeldRun, asked: ParsedRequest) -> LiveConversation:
        conversation = self._live[record.id] = LiveConversation(record, held)
        conversation.marks_failures = asked.client.marks_machinery
        held.conversations += 1
        if len(self._live) > MAX_LIVE:
            self._retire(next(one for one in self._live.values() if not one.requests))
        return conversation

    def _touch(self, conversation: LiveConversation) -> None:
        conversation.used = time.monotonic()
        self._live.move_to_end(conversation.record.id)

    def _report(
        self,
        conversation: LiveConversation,
        asked: ParsedRequest,
        rounds: list[Round],
        is_known: bool,
        is_awaited: bool,
    ) -> None:
        """`is_known`: the first round's reply came from here. `is_awaited`: and is unanswered."""
        record, history = conversation.record, asked.history
        is_new = is_awaited or record.answered != asked.round_key
        if is_new:
            if is_awaited and conversation.has_calls:
                conversation.take_results(_results_from(history, rounds[0], conversation))
            elif is_awaited:
                conversation.replay(rounds[0], not conversation.has_gap)
            conversation.take_results([])
            for one in rounds[is_known:]:
                conversation.replay(one, False)
            record.awaits, record.answered, record.heard = False, asked.round_key, set()
        if not asked.client.is_aside:
            is_opening = not (record.replies or is_known)
            is_routine = is_new and bool(history.last.raw_results)
            is_routine |= is_opening and conversation.held.has_person
            conversation.hear(asked.said, asked.client, is_routine)

    def sweep(self) -> None:
        """Let go of the conversations that have been idle for long."""
        with self.lock:
            oldest = time.monotonic() - IDLE_SECONDS
            for one in list(takewhile(lambda one: one.used < oldest, self._live.values())):
                if not (one.requests or one.is_timed):
                    self._retire(one)

    def _retire(self, conversation: LiveConversation, may_end: bool = True) -> None:
        record, held = conversation.record, conversation.held
        del self._live[record.id]
        is_stopped, is_at_work = conversation.find_stop(), bool(conversation.open)
        conversation.take_results([])
        if record.parent and may_end:
            conversation.agent.end()
        held.conversations -= 1
        if not held.conversations and held is not self.only:
            del self.runs[held.name]
            # A session's sub-agents may wake later, and would be taken for strays.
            is_over = may_end and held.name == record.id and not is_at_work
            if is_over and not held.run.local.joined:
                held.run.end()
                record.ended = True
        if record.replies or is_stopped:
            self.store.save(record)

    def forget(self, conversation: LiveConversation) -> None:
        """For one that no request can go on with."""
        with self.lock:
            if not conversation.requests and self._live.get(conversation.record.id) is conversation:
                self._retire(conversation)

    def close(self) -> None:
        """Runs are left open, for the next gateway to go on with."""
        with self.lock:
            for conversation in list(self._live.values()):
                self._retire(conversation, may_end=False)
            if self.only:
                self.only.run.end()


def _results_from(history: History, one: Round, conversation: LiveConversation) -> list[Result]:
    """Some clients put each call right before its result, which makes a round of each."""
    results, earlier = one.results, history.before(one)
    missing = {request.id for request, _ in conversation.open} - {result.id for result in results}
    while earlier and (more := [r for r in earlier.results if r.id and r.id in missing]):
        results, missing = more + results, missing - {result.id for result in more}
        earlier = history.before(earlier)
    return results
