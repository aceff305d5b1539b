"""The commands that ask the archive: for its report, or for the rows of a query."""

import csv
import io
import re
import sys
from typing import Annotated

import msgspec
import typer

from loopwarden.archive.query import QueryResult
from loopwarden.archive.report.render import print_report
from loopwarden.archive.report.types import FleetReport
from loopwarden.archive.routes import answer_report
from loopwarden.archive.table import table_lines
from loopwarden.cli import options
from loopwarden.cli.archive_access import ArchiveAccess
from loopwarden.cli.output import print_json, print_note
from loopwarden.model.errors import LoopwardenError, printable
from loopwarden.model.jsontext import well_formed
from loopwarden.model.text import UNICODE, decode
from loopwarden.policy.loading import load_policy

_NUMERIC = re.compile(r"(?:(?:Nullable|LowCardinality)\()*(?:U?Int\d|Float|Decimal)")
# Where a spreadsheet may start a cell: it splits at semicolons and tabs in some locales.
_FORMULA = re.compile(r"^(?=\s*[=+\-@＝＋－＠]|[\t\r\n])|(?<=[;\t])(?=[ \"]*[=+\-@])")


def report(
    archive: ArchiveAccess,
    as_json: options.Json = False,
    since: Annotated[
        str | None, options.option("--since", "Look back this far, such as 24h.", "DURATION")
    ] = None,
    policy: options.PolicyFile = None,
) -> None:
    """Sum up incidents, and spend against each budget."""
    given = load_policy(policy) if policy else None
    params = {"since": since} if since else {}
    answer = archive.ask(
        lambda opened: answer_report(opened, given or opened.stored_policy(), params),
        "GET",
        "/v1/report",
        params={**params, "policy": given.text} if given else params,
    )
    found = FleetReport.from_json(answer)
    if as_json:
        print_json(msgspec.Raw(found.to_json()))
    else:
        print_report(found)


def sql(
    archive: ArchiveAccess,
    query: Annotated[str, typer.Argument(help="A SELECT, or - to read it from standard input.")],
    as_json: options.Json = False,
    as_csv: Annotated[bool, options.option("--csv", "Print CSV that is safe to open.")] = False,
) -> None:
    """Query the archive: events, verdicts, incidents and the views over them."""
    if as_json and as_csv:
        raise LoopwardenError("give --json or --csv, not both")
    text = _standard_input() if query == "-" else well_formed(query)
    result = archive.query(text, QueryResult)
    (_print_json_lines if as_json else _print_csv if as_csv else _print_table)(result)
    if result.truncated:
        print_note(f"loopwarden: only the first {len(result.rows):,} rows are shown")


def _standard_input() -> str:
    try:
        return decode(sys.stdin.buffer.read(), "strict", UNICODE)
    except UnicodeDecodeError:
        raise LoopwardenError("the query is not text in UTF-8 or UTF-16") from None


def _text(cell: msgspec.Raw, null: str) -> str:
    raw = bytes(cell)
    if raw.startswith(b'"'):
        return msgspec.json.decode(raw, type=str)
    return null if raw == b"null" else raw.decode()


def _print_table(result: QueryResult) -> None:
    head = [printable(column.name) for column in result.columns]
    rows = [[printable(_text(cell, "NULL")) for cell in row] for row in result.rows]
    numbers = {index for index, column in enumerate(result.columns) if _NUMERIC.match(column.type)}
    print(*table_lines(head, rows, right=numbers), sep="\n")


def _print_json_lines(result: QueryResult) -> None:
    names = [column.name for column in result.columns]
    for row in result.rows:
        print_json(dict(zip(names, row, strict=True)))


def _print_csv(result: QueryResult) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe. Numbers stay numbers."""
    shown = printable if sys.stdout.isatty() else str
    numeric = [_NUMERIC.match(column.type) for column in result.columns]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(shown(_FORMULA.sub("'", column.name)) for column in result.columns)
    for row in result.rows:
        cells = zip((_text(cell, "") for cell in row), numeric, strict=True)
        writer.writerow(
            cell if number else shown(_FORMULA.sub("'", cell)) for cell, number in cells
        )
    sys.stdout.buffer.write(text.getvalue().encode())
    sys.stdout.buffer.flush()
