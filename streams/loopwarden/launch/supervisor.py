"""Runs a command behind a private gateway, until it ends or is killed."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from loopwarden.gateway.faults import Faults
from loopwarden.gateway.server import Gateway, GatewaySettings
from loopwarden.gateway.store import Store
from loopwarden.guard.errors import Killed
from loopwarden.guard.guard import Guard
from loopwarden.guard.report import Report
from loopwarden.launch.command import Command
from loopwarden.launch.pointing import Redirects
from loopwarden.launch.process import Process, find_program
from loopwarden.launch.terminal import Terminal
from loopwarden.model.errors import LoopwardenError


@dataclass(frozen=True)
class Outcome:
    status: int
    """The command's exit status, or the negated number of the signal that ended it."""
    report: Report
    killed: Killed | None
    survivors: list[int]
    """Processes of other users, such as those under `sudo`, that a kill could not end."""


async def supervise(
    command: Command,
    process: Process,
    guard: Guard,
    run: str,
    labels: Mapping[str, str],
    say: Callable[[str], object],
) -> Outcome:
    program = find_program(command.words[0], command.environment)
    redirects = Redirects(command)
    settings = GatewaySettings(
        upstreams=redirects.upstreams, labels=dict(labels), run=run, data=_data_folder(command, say)
    )
    survivors = []
    async with guard, Gateway(guard, settings) as gateway:
        if killed := gateway.find_killed():  # Of its fleet, or of a run of this name.
            return Outcome(0, killed.report, killed, [])
        with command.cleanup:
            redirects.point_at(gateway.base_urls)
            for note in command.notes:
                say(note)
            terminal = Terminal()
            process.start(program, command.words, command.environment)
            ended, kill = asyncio.wrap_future(process.ended), asyncio.create_task(gateway.killed())
            either: list[asyncio.Future[Any]] = [ended, kill]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            kill.cancel()
            if killed := gateway.find_killed():
                survivors = await asyncio.to_thread(process.end_tree)
                terminal.restore()
    # Only now are the calls that were under way charged.
    report = gateway.report()
    if killed:  # The kill may be an agent's, of which the run's report says nothing.
        report = replace(report, accomplished=False, why=killed.report.why)
    return Outcome(ended.result() if ended.done() else 0, report, killed, survivors)


def _data_folder(command: Command, say: Callable[[str], object]) -> Path | None:
    """A later command may resume a conversation, whose provider must see the same edits."""
    folder = command.folder("XDG_STATE_HOME", ".local/state") / "loopwarden"
    try:
        Store(folder, Faults()).close()
    except LoopwardenError as error:
        say(f"{error}. A conversation that is resumed later will lack this run's advice")
        return None
    return folder
