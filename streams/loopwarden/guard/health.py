"""Whether the pipeline is judging what a guard sends, and how far it has got."""

from loopwarden.client import Lag
from loopwarden.model.times import MINUTE, SECOND, format_duration

TICK_SECONDS = 0.25
PROBE_SECONDS = 2.0
SEND_SECONDS = 3.0
TAKEOVER_SECONDS = 10.0
MAX_WORKER_SILENCE = 2500
MAX_WORKER_LAG = MINUTE


class PipelineHealth:
    """It counts the guard's ticks, so a pause of this process isn't taken for the pipeline's."""

    def __init__(self) -> None:
        self.probing_since: float | None = None
        self.sending_since: float | None = None
        self.clock = 0.0
        self.judged_until = 0
        """The pipeline has judged this process's events up to that time."""
        self.probably_judged_until = 0
        """The same, taking an unknown lag of the workers to be zero."""
        self._reported: str | None = None
        self._last_healthy = 0.0
        self._late_since = self._late_until = 0
        """The oldest event that was slow to arrive, and when the last such arrived."""

    @property
    def problem(self) -> str | None:
        waits = (self.probing_since, PROBE_SECONDS), (self.sending_since, SEND_SECONDS)
        for since, timeout in waits:
            if since is not None and self.clock - since >= timeout:
                return f"it has not answered for {timeout:g} s"
        return self._reported

    @property
    def is_lost(self) -> bool:
        """Unhealthy for so long that the guard judges, from its partial view, in its place."""
        return self.clock - self._last_healthy >= TAKEOVER_SECONDS and self.problem is not None

    def tick(self) -> None:
        if self.problem is None:
            self._last_healthy = self.clock
        self.clock += TICK_SECONDS

    def take_delivery(self, since: int, now: int) -> None:
        """A lag counts from an event's arrival, which may be long after its own time."""
        if now - since > SECOND:
            self._late_since, self._late_until = self._late_since or since, now

    def take_lag(self, lag: Lag, sent_until: int) -> None:
        if lag.silent > MAX_WORKER_SILENCE:
            self._reported = "a worker has fallen silent"
        elif lag.behind is not None and lag.behind > MAX_WORKER_LAG:
            self._reported = f"the workers are {format_duration(lag.behind)} behind"
        else:
            self._reported = None
            judged = sent_until - max(lag.behind or 0, lag.silent) - SECOND  # Verdicts travel.
            if judged > self._late_until:
                self._late_since = 0
            self.probably_judged_until = judged = min(judged, self._late_since or judged)
            self.judged_until = judged - (MAX_WORKER_LAG if lag.behind is None else 0)

    def take_failure(self, cause: str) -> None:
        self._reported = cause
