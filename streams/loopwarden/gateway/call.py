"""One call of a model by this process. If all the calls in a reply are refused, it asks again.

`admit` it and send `body`. For a whole reply, `take` it, `judge` it and `settle` it. For a stream,
`feed` it, then `take_stream`, `judge` and `settle_stream`. Always `close` it.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

from loopwarden.gateway.edits import REFUSED_TOOL
from loopwarden.gateway.exchange import Exchange, Stopped
from loopwarden.gateway.hiding import refusals
from loopwarden.gateway.in_process import OwnTraffic
from loopwarden.gateway.naming import Naming
from loopwarden.gateway.relay import Relay
from loopwarden.guard.errors import Blocked, Killed, KillSignal
from loopwarden.guard.guard import Guard, traffic_of
from loopwarden.guard.run import innermost
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.jsontext import dumps, loads
from loopwarden.wire import splice
from loopwarden.wire.loose import Fields, mapping
from loopwarden.wire.routes import Route
from loopwarden.wire.sse import Splitter, event_in, rewritten

MAX_REFUSED_REPLIES = 4


class GuardedCall:
    """With `hides` false, refused calls are renamed, as the gateway does."""

    def __init__(
        self,
        guard: Guard,
        route: Route,
        body: bytes,
        provider: str | None,
        naming: Naming | None = None,
        hides: bool = True,
    ) -> None:
        self.traffic, self.api = traffic_of(guard, OwnTraffic), route.api
        self._run, agent = innermost(guard)
        self._naming = naming or Naming(agent=agent.name if agent else None)
        self._route, self._provider = route, provider
        self._hides = hides and self.api in splice.APIS and not route.is_aside
        self._given = self._next = self.body = body
        self.exchange: Exchange | None = None
        """None after a fault of ours: the reply is then to be passed on as it is."""
        self.reserves = True
        self._relay: Relay | None = None
        self._data: object = None
        self._replies: list[Fields] = []
        """Those that had refused calls, or followed one that had."""
        self._splice = splice.Splice(self.api)

    @contextmanager
    def _judging(self, stage: str) -> Iterator[None]:
        """Only `Killed` and `Blocked` leave it, and a fault of ours is counted."""
        try:
            yield
        except KillSignal as signal:  # SDKs don't clean up after a BaseException.
            raise signal.killed from None
        except Stopped as stopped:
            key = self.exchange.conversation.record.id if self.exchange else ""
            cause = stopped.cause or self.traffic.kills.get(key)
            raise cause or LoopwardenError(str(stopped)) from None
        except (Killed, Blocked):
            raise
        except Exception as error:
            self.traffic.faults.count(stage, error)

    def admit(self) -> None:
        with self._judging("request"):
            exchange = self._begin()
            exchange.admit()
            self.body = exchange.body

    async def aadmit(self) -> None:
        await self.traffic.runtime.aget_ready()
        with self._judging("request"):
            exchange = self._begin()
            await exchange.aadmit()
            self.body = exchange.body

    def _begin(self) -> Exchange:
        self.close()
        self.exchange = self._relay = None
        if self._hides and self.traffic.hiding and not self._replies:
            request = loads(self._given)
            if (whole := self.traffic.hiding.restore(self.api, request)) is not request:
                self._next = dumps(whole)
        self.body, conversations = self._next, self.traffic.conversations(self._run)
        self.exchange = Exchange(
            conversations, self._route, self.body, {}, self._naming, self._provider
        )
        self.exchange.reserves = self.reserves
        return self.exchange

    def stop_asking_for_usage(self, status: int, answer: bytes) -> bool:
        """True if `body` is to be sent anew."""
        if not (self.exchange and self.exchange.stop_asking_for_usage(status, answer)):
            return False
        self.body = self.exchange.body
        return True

    def take(self, body: bytes) -> None:
        with self._judging("reply"):
            self._data = self.exchange.take_body(body) if self.exchange else None

    def feed(self, data: bytes) -> bytes:
        """What to pass on now."""
        if self.exchange is None:
            return data
        if kill := self.exchange.kill:
            raise kill.cause or kill
        self._relay = self._relay or Relay(self.exchange, self.traffic.faults)
        passed = self._relay.feed(data)
        if self._replies:
            frames = Splitter().feed(passed)
            return self._joined(frames, list(map(event_in, frames)))
        return passed

    @property
    def is_complete(self) -> bool:
        return bool(self._relay and self._relay.is_complete)

    def take_stream(self) -> None:
        self.feed(b"")
        with self._judging("reply"):
            if self._relay:
                self._relay.take()

    def judge(self) -> None:
        with self._judging("reply"):
            if self.exchange:
                self.exchange.judge()
                self._after_judging(self.exchange)

    async def ajudge(self) -> None:
        with self._judging("reply"):
            if self.exchange:
                await self.exchange.ajudge()
                self._after_judging(self.exchange)

    def _after_judging(self, exchange: Exchange) -> None:
        self.traffic.await_calls(exchange.conversation, self._run)
        if exchange.refused and (kill := exchange.kill):
            raise kill

    def settle(self, body: bytes) -> bytes | None:
        """What the program gets in place of `body`. None if the model is to be asked again."""
        with self._judging("reply"):
            if self._has_hidden:
                shown = self._shown(mapping(self._data))
                return None if shown is None else dumps(shown)
            if self.exchange and self.exchange.refused:
                return dumps(self._data)
        return body

    def settle_stream(self) -> bytes | None:
        """The rest of the stream. None if the model is to be asked again."""
        relay = self._relay
        with self._judging("reply"):
            if not (relay and self.exchange and self._has_hidden):
                return relay.finish() if relay else b""
            is_joined = bool(self._replies)
            frames = Splitter().feed(relay.finish() + b"\n\n")
            events, reply = list(map(event_in, frames)), deepcopy(relay.stream.reply())
            for number, name in self.exchange.refused.items():
                self.api.rename(splice.calls_of(self.api, reply)[number], name)
            if (shown := self._shown(reply)) is None:
                self._splice.skip(reply, events[0])
                return None
            if self.exchange.refused:
                self._splice.remove_calls(events, shown, REFUSED_TOOL)
            return self._joined(frames, events, is_joined)
        return b"".join(relay.held if relay else ())

    @property
    def _has_hidden(self) -> bool:
        return bool(self._hides and self.exchange and (self.exchange.refused or self._replies))

    def _shown(self, reply: Fields) -> Fields | None:
        """The reply without its refused calls; None if it had no others."""
        api, exchange = self.api, self.exchange
        if not (exchange and api.reply_items(reply)):
            return reply
        self._replies.append(reply)
        if exchange.refused and len(exchange.refused) == len(splice.calls_of(api, reply)):
            if len(self._replies) >= MAX_REFUSED_REPLIES and exchange.block:
                raise exchange.block
            request = splice.answering(api, loads(self._next), reply, refusals(api, reply))
            self._next = dumps(request)
            return None
        shown = deepcopy(reply)
        splice.remove_calls(api, shown, REFUSED_TOOL)
        self.traffic.hiding.keep(api, loads(self._given), self._replies, shown)
        return shown

    def _joined(self, frames: list[bytes], events: list[Fields], is_later: bool = True) -> bytes:
        for event in events if is_later else ():
            self._splice.join(event)
        return rewritten(frames, events)

    def close(self, error: object = None) -> None:
        """Charge what came. With no `error`, a reply that is under way was dropped."""
        if exchange := self.exchange:
            with self.traffic.faults.passing("reply"):
                exchange.close(self._relay.stream if self._relay else None, error)

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close_after(error)
            raise

    def close_when_dropped(self, stream: object) -> None:
        """A stream that is dropped before its first chunk runs none of its code."""
        weakref.finalize(stream, self.traffic.runtime.pending_cleanup.append, self.close)

    def close_after(self, error: BaseException | None) -> None:
        is_failure = isinstance(error, Exception) and not isinstance(error, Killed | Blocked)
        self.close(error if is_failure else None)

    def end_turn(self) -> None:
        """Once it is closed: end the run, unless the program has calls to make or began the run."""
        if (exchange := self.exchange) is None or self._run or exchange.conversation.open:
            return
        if self._hides or not exchange.refused:
            with self.traffic.faults.passing("reply"):
                self.traffic.conversations(None).forget(exchange.conversation)
