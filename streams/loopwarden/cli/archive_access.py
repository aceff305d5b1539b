"""How commands get at an archive: through a running server, or by opening it."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import msgspec
import typer

from loopwarden.archive.announcement import announced_url
from loopwarden.archive.database import QueryTooLarge
from loopwarden.archive.routes import answer_sql
from loopwarden.archive.store import FOLDER, Archive, read_archive
from loopwarden.cli import options
from loopwarden.cli.extras import require_extra
from loopwarden.cli.options import DEFAULT_DATA, DEFAULT_URL, OptionGroup, http_url
from loopwarden.cli.output import print_note
from loopwarden.client.http import httpx_settings, read_token
from loopwarden.model.errors import LoopwardenError, printable
from loopwarden.wire.loose import object_in

T = TypeVar("T")

_TIMEOUT = httpx.Timeout(120, connect=5)


class ArchiveAccess(OptionGroup):
    """Of several places, `--url` wins, then `--clickhouse`, as it does over `--data` in `serve`."""

    def __init__(
        self,
        context: typer.Context,
        url: options.Url = None,
        data: options.Data = None,
        clickhouse: options.ClickHouse = None,
        namespace: options.Namespace = options.DEFAULT_NAMESPACE,
    ) -> None:
        self._context = context
        self._hint = "is `loopwarden serve` running?"
        self._data, self._clickhouse, self._namespace = data or DEFAULT_DATA, clickhouse, namespace
        self._url = url
        if not (url or clickhouse):
            self._url = announced_url(self._data)
            if not (self._url or data or (self._data / FOLDER).is_dir()):
                self._url = DEFAULT_URL
                self._hint = (
                    f"and there is no archive in {DEFAULT_DATA}. "
                    "Say where it is with --url, --data or --clickhouse"
                )

    def ask(self, direct: Callable[[Archive], bytes], method: str, path: str, **more: Any) -> bytes:
        """The route's answer: from the server, or from `direct`, which computes the same."""
        try:
            if self._url:
                return self._request(self._url, method, path, more)
            return direct(self._archive)
        except LoopwardenError as error:
            # ClickHouse's errors quote the values that it failed on.
            error.args = (printable(str(error)),)
            raise

    def query(self, sql: str, answer_type: type[T]) -> T:
        body, headers = msgspec.json.encode({"query": sql}), {"Content-Type": "application/json"}
        answer = self.ask(
            lambda archive: answer_sql(archive, body),
            "POST",
            "/v1/sql",
            content=body,
            headers=headers,
        )
        try:
            return msgspec.json.decode(answer, type=answer_type)
        except ValueError:
            raise LoopwardenError("the answer is no query's result; is that loopwarden?") from None

    @cached_property
    def _archive(self) -> Archive:
        """Open until the command ends."""
        if self._clickhouse:
            require_extra("server", "Reading from ClickHouse")
        else:
            require_extra("embedded", "Reading a data folder")
        logging.getLogger("clickhouse_connect").setLevel(logging.CRITICAL)  # It raises them too.
        archive = read_archive(self._clickhouse, self._data, self._namespace)
        return self._context.with_resource(closing(archive))

    def _request(self, url: str, method: str, path: str, more: dict[str, Any]) -> bytes:
        url = http_url(url).rstrip("/")
        try:
            parts = urlsplit(url)
            place = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            settings = httpx_settings(url, read_token())
            answer = httpx.request(method, url + path, timeout=_TIMEOUT, **settings, **more)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, ValueError):
            raise LoopwardenError(f"--url must look like {DEFAULT_URL}") from None
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise LoopwardenError(f"no answer from {place} ({cause}), {self._hint}") from None
        if answer.status_code != httpx.codes.OK:
            fields = object_in(answer.content)
            kind = QueryTooLarge if fields.get("too_large") else LoopwardenError
            raise kind(fields.get("error") or f"{place} answered {answer.status_code}")
        if answer.headers.get("Loopwarden-Archive") == "behind":
            print_note("loopwarden: the archive is behind, so the latest records are missing")
        return answer.content
