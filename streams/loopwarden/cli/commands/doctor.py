"""`loopwarden doctor`"""

import sys
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import requires, version
from itertools import chain
from typing import Annotated

import typer

from loopwarden.cli import options
from loopwarden.cli.extras import has_extra, install_line
from loopwarden.cli.options import DEFAULT_DATA, DEFAULT_URL, option
from loopwarden.cli.output import coloured, print_json
from loopwarden.doctor import examine
from loopwarden.doctor.diagnosis import Diagnosis
from loopwarden.doctor.hook import check_hook
from loopwarden.model.errors import printable
from loopwarden.model.signing import Signer

FAILED_STATUS = 1

_COLOURS = {"ok": 32, "skip": 2, "warn": 33, "fail": 31}
_EXTRAS = {"server": "`serve` and `worker`", "embedded": "an archive without a ClickHouse server"}

WorkerMetrics = Annotated[
    list[str] | None,
    option("--worker-metrics", "A worker's metrics, to compare its key and policy.", "URL"),
]


def command(
    url: options.Url = None,
    kafka: options.Kafka = None,
    clickhouse: options.ClickHouse = None,
    data: options.Data = None,
    policy: options.PolicyFile = None,
    worker_metrics: WorkerMetrics = None,
    signing_key: options.SigningKey = None,
    namespace: options.Namespace = options.DEFAULT_NAMESPACE,
    as_json: options.Json = False,
) -> None:
    """Check a deployment and say what to fix. It changes nothing.

    It checks the parts that you name, or else the local server. Exits with 1 if a check fails.
    """
    if not any((url, kafka, clickhouse, data, policy, worker_metrics)):
        url, data = DEFAULT_URL, DEFAULT_DATA if DEFAULT_DATA.exists() else None
    signer = Signer(signing_key, namespace) if signing_key else None
    found = examine(namespace, url, kafka, clickhouse, data, policy, signer, worker_metrics or ())
    counts = Counter[str]()
    for finding in chain(_check_install(), check_hook(), found):
        counts[finding.status] += 1
        if as_json:
            print_json(finding._asdict())
        else:
            _print(finding)
    if not as_json:
        print(f"\n{counts['fail']} failed, {counts['warn']} to look at, {counts['ok']} fine.")
    if counts["fail"]:
        raise typer.Exit(FAILED_STATUS)


def _check_install() -> Iterator[Diagnosis]:
    python = ".".join(map(str, sys.version_info[:3]))
    yield Diagnosis("install", "ok", f"loopwarden {version('loopwarden')} on Python {python}")
    for extra, purpose in _EXTRAS.items():
        if has_extra(extra):
            yield Diagnosis("install", "ok", f"the extra '{extra}' is installed")
        else:
            missing = f"no extra '{extra}', which is needed only for {purpose}"
            yield Diagnosis("install", "skip", missing, install_line(extra))
    if has_extra("server"):
        yield from _check_pins()


def _check_pins() -> Iterator[Diagnosis]:
    """Installing something else can move a package that the worker needs at one version."""
    from packaging.requirements import Requirement

    for wanted in map(Requirement, requires("loopwarden") or ()):
        in_server = wanted.marker and wanted.marker.evaluate({"extra": "server"})
        if in_server and wanted.name in ("faust-streaming", "aiokafka"):
            found = version(wanted.name)
            if found not in wanted.specifier:
                problem = f"{wanted.name} is {found}, and a worker needs {wanted.specifier}"
                yield Diagnosis("install", "fail", problem, install_line("server"))


def _print(finding: Diagnosis) -> None:
    status = coloured(finding.status.upper().ljust(4), _COLOURS[finding.status])
    print(f"{status}  {finding.check:12}  {printable(finding.message)}", flush=True)
    if finding.fix:
        print(f"{'':20}Fix: {printable(finding.fix)}", flush=True)
