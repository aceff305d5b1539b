"""Follows verdicts across lost connections."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from loopwarden.client import CAUGHT_UP, News
from loopwarden.model.clock import now_ms
from loopwarden.model.lifts import to_lift
from loopwarden.model.standing import Standing
from loopwarden.model.verdict import Verdict
from loopwarden.runtime.backoff import Backoff

Follow = Callable[[], Iterable[News]]
"""Opens one connection: `Client.follow`, with its arguments bound."""


class Outage(NamedTuple):
    """A connection failed. What follows, up to `CAUGHT_UP`, lists all that stands again."""

    error: Exception
    is_new: bool
    """It is the first failure since the start or the last `CAUGHT_UP`: the one to log."""


def reconnecting(
    follow: Follow, closed: threading.Event, longest_pause: float = 3.0
) -> Iterator[News | Outage]:
    """All that each connection yields, repeats included, until `closed` is set."""
    backoff = Backoff(longest=longest_pause)
    is_down = False
    while not closed.is_set():
        try:
            for news in follow():
                if news is CAUGHT_UP:
                    backoff.reset()
                    is_down = False
                yield news
        except Exception as error:
            if not closed.is_set():
                yield Outage(error, is_new=not is_down)
            is_down = True
        backoff.wait(closed)


def replicate(
    follow: Follow,
    closed: threading.Event,
    lift_reason: str = "It ended while the connection was down.",
    known: Iterable[Verdict] = (),
) -> Iterator[News | Outage]:
    """Like `reconnecting`, but each verdict comes once, and no lift is missed.

    Before each `CAUGHT_UP` comes a lift for every verdict that was `known` or yielded earlier and
    that the new connection did not list. It has the id of the real lift.
    """
    standing = Standing()
    for verdict in known:
        standing.add(verdict)
    listed: set[str] | None = set()
    for news in reconnecting(follow, closed):
        now = now_ms()
        if isinstance(news, Outage):
            listed = set()
        elif listed is not None and isinstance(news, Verdict):
            listed.add(news.id)
        elif listed is not None and news is CAUGHT_UP:
            gone = [verdict for verdict in standing.matching(now) if verdict.id not in listed]
            yield from filter(standing.add, (to_lift(v, now, "", lift_reason) for v in gone))
            listed = None
        if not isinstance(news, Verdict) or standing.add(news):
            yield news
        standing.sweep(now)
