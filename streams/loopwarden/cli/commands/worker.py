"""`loopwarden worker`"""

import asyncio
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

from loopwarden.cli import ERROR_STATUS, options
from loopwarden.cli.extras import require_extra
from loopwarden.cli.logs import Log, LogFormat
from loopwarden.cli.options import option
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.signing import Signer
from loopwarden.policy.loading import load_policy

Partitions = Annotated[
    int | None,
    option("--partitions", "For topics that don't exist yet; 8 by default.", "N", min=1, max=1024),
]
Published = Annotated[
    Path | None,
    option("--policy", "Publish this TOML file. Without it, follow the policy topic.", "FILE"),
]
Data = Annotated[
    Path | None, option("--data", "Unused by a worker, whose state is all in Kafka.", "DIR")
]
MetricsPort = Annotated[
    int | None,
    option("--metrics-port", "Serve /metrics here; 0 takes a free port.", "N", min=0, max=65535),
]
MetricsHost = Annotated[str, option("--metrics-host", "The address for /metrics.", "ADDRESS")]

_log = logging.getLogger(__name__)


def command(
    kafka: options.Kafka = None,
    policy: Published = None,
    namespace: options.Namespace = options.DEFAULT_NAMESPACE,
    partitions: Partitions = None,
    signing_key: options.SigningKey = None,
    schema_registry: options.RegistryUrl = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_format: LogFormat = None,
    data: Data = None,
) -> None:
    """Judge the events on Kafka. Start up to as many workers as there are partitions."""
    log = Log(log_format)
    try:
        require_extra("server", "A worker")
        if not kafka:
            raise LoopwardenError("a worker needs a broker: give --kafka HOST:PORT")
        given = load_policy(policy) if policy else None

        import uvloop

        from loopwarden.kafka.connection import Connection
        from loopwarden.kafka.registry import SchemaRegistry
        from loopwarden.kafka.topics import Topics
        from loopwarden.worker.process import WorkerProcess

        registry = SchemaRegistry(schema_registry) if schema_registry else None
        signer = Signer(signing_key, namespace)
        process = WorkerProcess(Connection(kafka), Topics(namespace), signer, registry)
        if metrics_port is not None:
            process.metrics.listen(metrics_host, metrics_port)
        asyncio.set_event_loop(loop := uvloop.new_event_loop())
        loop.run_until_complete(process.run(given, partitions, policy))
    except LoopwardenError as error:
        log.refuse(error)
        _exit(ERROR_STATUS)
    except (Exception, asyncio.CancelledError):
        _log.critical("A fault in loopwarden ended the worker", exc_info=True)
        _exit(1)
    _exit(0)


def _exit(status: int) -> NoReturn:
    """Python would wait for Faust's consumer thread, which hangs while the broker is gone."""
    sys.stderr.flush()
    os._exit(status)
