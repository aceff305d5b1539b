"""Wraps a graph's `stream` and `astream`, which every way to run it goes through.

Callbacks don't learn which graph runs, and can't turn a cancellation into `Killed`.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, aclosing, closing, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from langgraph.pregel import Pregel

AnyGraph = Pregel[Any, Any, Any, Any]
Watch = Callable[[], AbstractContextManager[None]]

_END = object()
_starting: ContextVar["GraphStream | None"] = ContextVar("loopwarden_stream", default=None)
_watched_types: set[type] = set()


class GraphStream:
    """One run of a graph. It is idle unless a guard's callbacks claim it."""

    def __init__(self, graph: AnyGraph, is_async: bool) -> None:
        self.graph, self._is_async, self.is_claimed = graph, is_async, False
        self._watch: Watch | None = None
        self._advancing = ExitStack()

    @staticmethod
    def claim() -> "GraphStream | None":
        """The first chain that starts within a stream is the graph's own."""
        stream = _starting.get()
        if stream is None or stream.is_claimed:
            return None
        stream.is_claimed = True
        return stream

    def watch(self, watch: Watch) -> None:
        if self._is_async:
            self._watch = watch
            self._advancing.enter_context(watch())

    @contextmanager
    def advancing(self) -> Iterator[None]:
        """Between chunks the task is the reader's, and must not be cancelled."""
        with self._advancing as stack:
            if not self.is_claimed:
                stack.callback(_starting.reset, _starting.set(self))
            elif self._watch:
                stack.enter_context(self._watch())
            yield


def watch_streams(graph: AnyGraph) -> None:
    """By its class, so that copies such as `with_config` makes are watched too."""
    kind: type = type(graph)
    if kind not in _watched_types:
        graph.__class__ = _watched(kind)


@cache
def _watched(kind: Any) -> Any:
    @wraps(kind.stream)
    def stream(graph: AnyGraph, *given: Any, **options: Any) -> Iterator[Any]:
        run = GraphStream(graph, is_async=False)
        with closing(kind.stream(graph, *given, **options)) as chunks:
            while True:
                with run.advancing():
                    chunk = next(chunks, _END)
                if chunk is _END:
                    return
                yield chunk

    @wraps(kind.astream)
    async def astream(graph: AnyGraph, *given: Any, **options: Any) -> AsyncIterator[Any]:
        run = GraphStream(graph, is_async=True)
        async with aclosing(kind.astream(graph, *given, **options)) as chunks:
            while True:
                with run.advancing():
                    chunk = await anext(chunks, _END)
                if chunk is _END:
                    return
                yield chunk

    members = {"stream": stream, "astream": astream, "__module__": kind.__module__}
    watched = type(kind.__name__, (kind,), members)
    _watched_types.add(watched)
    return watched
