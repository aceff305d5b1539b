"""A namespace and a worker that last as long as the demo."""

import asyncio
import logging
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from loopwarden.client.kafka import KafkaClient
from loopwarden.demo.agents import POLICY
from loopwarden.kafka.connection import Connection
from loopwarden.kafka.workers import READY
from loopwarden.model.errors import LoopwardenError
from loopwarden.policy.loading import parse_policy

START_SECONDS = 90
STOP_SECONDS = 10


@contextmanager
def own_namespace(bootstrap: str) -> Iterator[str]:
    namespace = f"loopwarden_demo_{secrets.token_hex(4)}"
    with closing(KafkaClient(bootstrap, namespace)) as client:
        client.publish(parse_policy(POLICY))
    try:
        yield namespace
    finally:
        try:
            asyncio.run(_delete_topics(bootstrap, namespace))
        except LoopwardenError as error:
            logging.getLogger("loopwarden").warning("topics %s.* are left: %s", namespace, error)


async def _delete_topics(bootstrap: str, namespace: str) -> None:
    async with Connection(bootstrap).admin_session() as admin:
        await admin.delete_topics([t for t in await admin.list_topics() if t.startswith(namespace)])


def has_workers(bootstrap: str, namespace: str) -> bool:
    with closing(KafkaClient(bootstrap, namespace)) as client:
        return client.last_checkpoint() is not None


@contextmanager
def worker(bootstrap: str, namespace: str) -> Iterator[None]:
    command = [sys.executable, "-m", "loopwarden", "worker"]
    command += ["--kafka", bootstrap, "--namespace", namespace]
    # The worker would publish this one over the namespace's own.
    variables = {name: value for name, value in os.environ.items() if name != "LOOPWARDEN_POLICY"}
    with tempfile.TemporaryDirectory(prefix="loopwarden-demo-") as folder:
        log = Path(folder, "worker.log")
        with log.open("wb") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file, env=variables)
        try:
            _wait_until_ready(process, log)
            yield
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _wait_until_ready(process: "subprocess.Popen[bytes]", log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while READY.encode() not in log.read_bytes():
        if process.poll() is not None or time.monotonic() > deadline:
            said = log.read_text(encoding="utf-8", errors="replace")[-2000:].strip()
            raise LoopwardenError(f"the demo's worker did not start:\n{said}")
        time.sleep(0.1)
