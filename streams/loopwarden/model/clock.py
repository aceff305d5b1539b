"""The wall clock, and one that is never set."""

import time
from collections.abc import Callable

Clock = Callable[[], int]
now_ns = time.time_ns
"""For revisions, two of which may fall in one millisecond."""


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def monotonic_ms() -> int:
    return time.monotonic_ns() // 1_000_000
