"""Puts the terminal back as it was, for a command that had no chance to."""

import os
import signal
import termios
from contextlib import suppress
from io import FileIO

_CONTROLLING = "/dev/tty"
_RESET = (
    b"\x1b7\x1b[?1049l"  # Leave the alternate screen; if it wasn't in use, the cursor stays put.
    b"\x1b7\x1b[r\x1b8"  # Scroll the whole screen.
    b"\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l"  # No mouse or focus reports.
    b"\x1b[?2004l\x1b[<u\x1b[>4m"  # Plain pastes and keys.
    b"\x1b[?2026l\x1b[?25h\x1b[0m\r\n"  # Draw at once, with a cursor and no colour.
)


def is_in_foreground() -> bool:
    with suppress(OSError), FileIO(_CONTROLLING, "r+") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class Terminal:
    def __init__(self) -> None:
        self._modes = None
        self._blocking = {stream: os.get_blocking(stream) for stream in range(3)}
        if is_in_foreground():
            with FileIO(_CONTROLLING, "r+") as terminal:
                self._modes = termios.tcgetattr(terminal)

    def restore(self) -> None:
        for stream, blocking in self._blocking.items():
            os.set_blocking(stream, blocking)
        if self._modes is None:
            return
        with suppress(OSError, termios.error), FileIO(_CONTROLLING, "r+") as terminal:
            foreground = os.tcgetpgrp(terminal.fileno())
            if not _has_members(foreground):  # The command had taken it, as shells do.
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})
                os.tcsetpgrp(terminal.fileno(), os.getpgrp())
            if is_in_foreground():
                terminal.write(_RESET)
                termios.tcsetattr(terminal, termios.TCSAFLUSH, self._modes)


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    return True
