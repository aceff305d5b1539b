"""Reads requests' bodies, within limits for each, for each fleet and for all together."""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from fastapi import Request

from loopwarden.model.errors import HttpError
from loopwarden.server.access.callers import caller

LOOKED_AT_BYTES = 64 << 10

# In an event, or as an attribute in OTLP's JSON or Protobuf.
_FLEET = re.compile(
    rb'fleet(?:"\s*:\s*"|",\s*"value":\s*\{\s*"stringValue":\s*"|\x12.\n.)([^"\x00-\x1f]{0,200})',
    re.DOTALL,
)
MAX_BODY_BYTES = 64 << 20
MAX_HELD_BYTES = 256 << 20
MAX_SHARE_BYTES = 16 << 20
"""A fleet with so much held already gets no other large body in."""
SMALL_BODY_BYTES = 64 << 10
"""So small a body is always let in, and needs no thread: large ones can't crowd it out."""
TINY_BODY_BYTES = 2 << 10
"""Parsing it takes less time than its request, so taking turns would spare nobody."""
MAX_SILENCE_SECONDS = 30.0
MAX_CONCURRENT_PARSES = 2
_INFLATE_STEP = 1 << 20
_COMPRESSED = (b"\x1f\x8b", b"x\x9c")
"""How gzip and zlib begin."""

T = TypeVar("T")
_share = ContextVar["BodyQuota"]("share")


@dataclass(slots=True)
class BodyQuota:
    held_bytes: int = 0
    requests: int = 0
    parsing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Shares:
    """Keeps one fleet's bodies from taking all the room and the parsing, before any is parsed."""

    def __init__(self) -> None:
        self._shares: dict[object, BodyQuota] = {}

    @contextmanager
    def of(self, token_fleets: frozenset[str] | None, beginning: bytes) -> Iterator[BodyQuota]:
        """By the fleets that the token is limited to, or else the first that the body names."""
        named = None if token_fleets else _FLEET.search(beginning, 0, LOOKED_AT_BYTES)
        owner = named[1] if named else token_fleets
        share = self._shares.setdefault(owner, BodyQuota())
        share.requests += 1
        try:
            yield share
        finally:
            share.requests -= 1
            if not share.requests:
                del self._shares[owner]


class Bodies:
    def __init__(self) -> None:
        self._held = 0
        self._shares = Shares()
        self._parsers = ThreadPoolExecutor(MAX_CONCURRENT_PARSES, "loopwarden-parse")

    @asynccontextmanager
    async def read(self, request: Request, limit: int = MAX_BODY_BYTES) -> AsyncIterator[bytes]:
        """The body, decompressed. A large one counts as held until the block ends."""
        content, pieces, size = _content(request, limit), list[bytes](), 0
        while size <= SMALL_BODY_BYTES and (piece := await anext(content, None)) is not None:
            pieces.append(piece)
            _check_size(size := size + len(piece), limit)
        with self._shares.of(caller(request).fleets, b"".join(pieces)) as share:
            _share.set(share)
            held = size if size > SMALL_BODY_BYTES else 0
            try:
                if held:
                    self._hold(share, held, held)
                async for piece in content:
                    pieces.append(piece)
                    self._hold(share, len(piece), held := held + len(piece))
                    _check_size(held, limit)
                body = b"".join(pieces)
                pieces.clear()
                yield body
            finally:
                self._held -= held
                share.held_bytes -= held

    async def parse(self, body: bytes, parser: Callable[[bytes], T]) -> T:
        """Inside the block of `read`. A fleet's bodies go one at a time, so others get between."""
        parsing = _share.get().parsing
        if len(body) <= TINY_BODY_BYTES and not parsing.locked():
            return parser(body)
        async with parsing:
            if len(body) > SMALL_BODY_BYTES:
                return await asyncio.wrap_future(self._parsers.submit(parser, body))
            await asyncio.sleep(0)
            return parser(body)

    def _hold(self, share: BodyQuota, more: int, own: int) -> None:
        """`own` is the size of this body so far, `more` included."""
        self._held += more
        share.held_bytes += more
        if share.held_bytes - own >= MAX_SHARE_BYTES:
            raise HttpError(429, "this fleet sends events faster than they are read; slow down")
        if self._held > MAX_HELD_BYTES:
            raise HttpError(429, "the server is busy with other large requests")

    def close(self) -> None:
        self._parsers.shutdown(cancel_futures=True)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HttpError(
            413, f"the limit for this request is {limit >> 20} MiB, after decompression; send less"
        )


async def _content(request: Request, limit: int) -> AsyncIterator[bytes]:
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise HttpError(415, "this Content-Encoding is not supported; use gzip, deflate or none")
    _check_size(int(request.headers.get("content-length", 0)), limit)
    inflater = None if encoding in ("", "identity") else _Inflater()
    received, more = 0, True
    while more:
        chunk, more = await _next_chunk(request)
        if not chunk:
            continue
        if not received and chunk.startswith(_COMPRESSED):
            # `curl --data-binary @events.gz` sends no header, nor does gRPC.
            inflater = _Inflater()
        received += len(chunk)
        _check_size(received, limit)
        for piece in inflater.feed(chunk) if inflater else (chunk,):
            yield piece
            if len(piece) == _INFLATE_STEP:
                await asyncio.sleep(0)
    if inflater and inflater.unfinished:
        raise HttpError(400, "the compressed body is cut off")


async def _next_chunk(request: Request) -> tuple[bytes, bool]:
    """With whether there are more."""
    with suppress(TimeoutError):
        async with asyncio.timeout(MAX_SILENCE_SECONDS):
            message = await request.receive()
        if message["type"] == "http.request":
            return message.get("body", b""), message.get("more_body", False)
    raise HttpError(408, "the request's body never arrived in full")


class _Inflater:
    """gzip or zlib, in steps of a bounded size. A gzip file may have several members."""

    def __init__(self) -> None:
        self.unfinished = False
        self._member = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def feed(self, data: bytes) -> Iterator[bytes]:
        more = bool(data)
        while more:
            try:
                piece = self._member.decompress(data, _INFLATE_STEP)
            except zlib.error:
                raise HttpError(400, "the body is not valid gzip or deflate") from None
            yield piece
            self.unfinished = not self._member.eof
            if self.unfinished:
                data = self._member.unconsumed_tail
                more = bool(data) or len(piece) == _INFLATE_STEP
            else:
                data = self._member.unused_data
                more = bool(data)
                self._member = zlib.decompressobj(zlib.MAX_WBITS | 32)
