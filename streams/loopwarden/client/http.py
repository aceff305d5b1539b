"""The client of a `loopwarden serve`. It imports httpx at first use, to load quickly."""

from __future__ import annotations

import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from loopwarden.client import CAUGHT_UP, Lag, News
from loopwarden.client.addresses import is_loopback, without_secrets
from loopwarden.client.admitting import admitted
from loopwarden.model.approval import Approval
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError, Refused, Unreachable
from loopwarden.model.event import Event
from loopwarden.model.jsontext import loads, to_text
from loopwarden.model.lease import decode_grant
from loopwarden.model.times import SECOND
from loopwarden.model.verdict import Verdict
from loopwarden.policy.loading import parse_policy
from loopwarden.policy.manual_shadows import shadow_from_json, with_shadows
from loopwarden.policy.schema import Policy
from loopwarden.runtime.backoff import Backoff
from loopwarden.wire.loose import object_in

if TYPE_CHECKING:
    import httpx

MAX_REQUEST_EVENTS = 1000
MAX_REQUEST_BYTES = 4 << 20
CONNECT_SECONDS = 5.0
SILENCE_SECONDS = 35.0
"""A stream has a keep-alive every ten seconds, so three were missed."""
_LONGEST_PAUSE_SECONDS = 2.0
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504, 507)


class HttpClient:
    def __init__(self, url: str, retry_seconds: float = 30.0, token: str | None = None) -> None:
        """`send` tries again for `retry_seconds`, unless the server has never answered."""
        self._url = url.rstrip("/")
        self._name = without_secrets(self._url)
        self._retry_seconds = retry_seconds
        self._token = read_token(token)
        self._answered = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._session: httpx.Client | None = None
        self._streams: set[socket.socket] = set()

    def send(self, events: Sequence[Event]) -> None:
        with admitted(events, self._name) as batch:
            start = 0
            for lines in _requests(batch.events):
                for fault in self._post(b"\n".join(lines)):
                    cause = ": ".join(filter(None, (fault["field"], fault["error"])))
                    batch.rejected[batch.places[start + fault["item"] - 1]] = cause
                start += len(lines)

    def follow(
        self, fleet: str | None = None, run: str | None = None, *, approvals: bool = False
    ) -> Iterator[News]:
        query = {name: value for name, value in (("fleet", fleet), ("run", run)) if value}
        options = {"sync": True, "approvals": approvals, "advisory": True}
        return self._stream("/v1/verdicts", query | options)

    def grants(self, fleet: str, process: str) -> Iterator[News]:
        return self._stream("/v1/grants", {"fleet": fleet, "process": process})

    def _stream(self, path: str, query: dict[str, Any]) -> Iterator[News]:
        import httpx

        try:
            with self._http().stream(
                "GET", path, params=query, headers={"Accept": "text/event-stream"}
            ) as response:
                yield from self._read_stream(response)
            failure = Unreachable(f"{self._name} ended the stream of verdicts")
        except httpx.HTTPError as error:
            failure = self._unreachable(error)
        except (Unreachable, RuntimeError):  # httpx raises the latter once it is closed.
            if not self._closed.is_set():
                raise
        if not self._closed.is_set():
            raise failure

    def policy(self) -> Policy:
        return _policy_of(self.call("GET", "/v1/policy"))

    def lag(self) -> Lag:
        response = self._request("GET", "/readyz", timeout=CONNECT_SECONDS)
        if response.is_server_error:
            raise self._failure(response)
        if not response.is_success:  # A proxy may pass on nothing but /v1.
            return Lag(None, 0)
        answer = object_in(response.content)
        seconds = answer.get("worker_lag_seconds", 0), answer.get("worker_silence_seconds", 0)
        return Lag(*(round(value * 1000) for value in seconds))

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        query: dict[str, str] | None = None,
        seconds: float = SILENCE_SECONDS,
    ) -> dict[str, Any]:
        """One request with a JSON answer. It isn't tried again: a person is there to decide."""
        import httpx

        content = None if body is None else to_text(body)
        headers = {"Content-Type": "application/json"}
        timeout = httpx.Timeout(seconds, connect=CONNECT_SECONDS)
        response = self._request(
            method, path, content=content, params=query, headers=headers, timeout=timeout
        )
        if response.is_success and (answer := object_in(response.content)):
            return answer
        raise self._failure(response)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for stream in self._streams:
                with suppress(OSError):  # Closing alone wouldn't wake a thread that is reading.
                    stream.shutdown(socket.SHUT_RDWR)
            if not self._streams and self._session:
                self._session.close()

    def _read_stream(self, response: httpx.Response) -> Iterator[News]:
        if not response.headers.get("content-type", "").startswith("text/event-stream"):
            response.read()
            raise self._failure(response)
        stream = response.extensions["network_stream"].get_extra_info("socket")
        with self._lock:
            self._streams.add(stream)
        try:
            if not self._closed.is_set():
                yield from _read_news(response)
        finally:
            with self._lock:
                self._streams.discard(stream)
            if self._closed.is_set():
                self.close()

    def _post(self, body: bytes) -> list[dict[str, Any]]:
        """Returns what is wrong with the items that were not stored."""
        import httpx

        deadline = time.monotonic() + self._retry_seconds
        backoff = Backoff(longest=_LONGEST_PAUSE_SECONDS)
        while True:
            try:
                response = self._http().post("/v1/events", content=body)
            except httpx.HTTPError as error:
                failure, retry_after = self._unreachable(error), 0.0
                if isinstance(error, httpx.ConnectError) and not self._answered:
                    raise failure from None
            else:
                self._answered = True
                if (faults := object_in(response.content).get("errors")) is not None:
                    return list(faults)
                if not isinstance(refusal := self._failure(response), Unreachable):
                    raise refusal
                failure, retry_after = refusal, _retry_after(response)
            wait = max(backoff.next_pause(), retry_after * random.uniform(1, 1.25))
            if time.monotonic() + wait > deadline or self._closed.wait(wait):
                raise failure

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        import httpx

        try:
            return self._http().request(method, path, **options)
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None

    def _http(self) -> httpx.Client:
        import httpx

        with self._lock:
            if self._closed.is_set():
                raise Unreachable("the client is closed")
            if self._session is None:
                self._session = httpx.Client(
                    base_url=self._url,
                    headers={"Content-Type": "application/x-ndjson"},
                    timeout=httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS),
                    **httpx_settings(self._url, self._token),
                )
            return self._session

    def _unreachable(self, error: Exception) -> Unreachable:
        cause = str(error).rstrip(".") or type(error).__name__
        hint = "Is `loopwarden serve` running?"
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            hint = "SSL_CERT_FILE names the certificates to trust."
        return Unreachable(f"can't reach {self._name}: {cause}. {hint}")

    def _failure(self, response: httpx.Response) -> Unreachable | Refused:
        status = response.status_code
        retry = status in _WORTH_RETRYING
        unexplained = response.reason_phrase if retry else "is it a `loopwarden serve`?"
        cause = object_in(response.content).get("error", unexplained)
        message = f"{self._name} answered {status}: {cause}"
        return Unreachable(message) if retry else Refused(message)


def read_token(given: str | None = None) -> str | None:
    """It is checked here, since httpx quotes a header that it refuses."""
    token = (os.environ.get("LOOPWARDEN_TOKEN", "") if given is None else given).strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise LoopwardenError("the token has a space or another character that no token has")
    return token or None


def httpx_settings(url: str, token: str | None) -> dict[str, Any]:
    import httpx

    def sign(request: httpx.Request) -> httpx.Request:
        request.headers["Authorization"] = f"Bearer {token}"
        return request

    address = urlsplit(url)
    settings: dict[str, Any] = {"trust_env": not is_loopback(address.hostname or "")}
    if token:
        settings["auth"] = sign
    if address.scheme == "https":
        try:
            settings["verify"] = httpx.create_ssl_context()  # SSL_CERT_FILE, on loopback too.
        except OSError:
            raise LoopwardenError("SSL_CERT_FILE must name a readable PEM file") from None
    return settings


def _read_news(response: httpx.Response) -> Iterator[News]:
    """Messages of a kind that a later version may add are skipped."""
    from httpx_sse import EventSource

    for message in EventSource(response).iter_sse():
        if message.event == "message" and message.data:
            yield Verdict.from_json(loads(message.data))
        elif message.event == "policy":
            yield _policy_of(loads(message.data))
        elif message.event == "approval":
            yield Approval.from_json(loads(message.data))
        elif message.event == "grant":
            yield decode_grant(message.data)
        elif message.event == "caught_up":
            yield CAUGHT_UP


def _policy_of(fields: dict[str, Any]) -> Policy:
    # A token for some fleets gets only their part of the text, under the whole policy's version.
    policy = replace(parse_policy(fields["toml"]), version=fields["version"])
    return with_shadows(policy, map(shadow_from_json, fields["brakes"]))


def _requests(events: Sequence[Event]) -> Iterator[list[bytes]]:
    lines, size = list[bytes](), 0
    for event in events:
        fields = event.to_json()
        if event.id is None:  # With an id it counts once, even if a lost answer makes us resend.
            fields["id"] = uuid.uuid4().hex
        lines.append(msgspec.json.encode(fields))
        size += len(lines[-1])
        if len(lines) >= MAX_REQUEST_EVENTS or size >= MAX_REQUEST_BYTES:
            yield lines
            lines, size = [], 0
    if lines:
        yield lines


def _retry_after(response: httpx.Response) -> float:
    """Seconds, or a date, as a proxy in between may write it."""
    from email.utils import parsedate_to_datetime

    given = response.headers.get("retry-after", "")
    try:
        if given.isdigit():
            return float(given)
        return parsedate_to_datetime(given).timestamp() - now_ms() / SECOND
    except ValueError:
        return 0.0
