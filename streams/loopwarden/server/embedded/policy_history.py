"""Earlier policies, in a file beside the log, which keeps only the one in force."""

import logging
import threading
from pathlib import Path

import msgspec

from loopwarden.model.clock import now_ms
from loopwarden.policy.history import Published, history_of
from loopwarden.policy.schema import Policy

_log = logging.getLogger(__name__)


class PolicyHistory:
    """Safe across threads. It never keeps a policy from coming into force."""

    def __init__(self, folder: Path, in_force: Policy) -> None:
        self._file = folder / "policy-history.json"
        self._lock = threading.Lock()
        self.versions = history_of([*self._read(), Published(in_force.version, in_force.text)])

    def add(self, policy: Policy) -> None:
        with self._lock:
            new = Published(policy.version, policy.text, now_ms())
            self.versions = history_of([*self.versions, new])
            draft = self._file.with_suffix(".new")
            try:
                draft.touch(0o600)
                draft.write_bytes(msgspec.json.encode(self.versions))
                draft.replace(self._file)
            except OSError as error:
                _log.warning("Can't write %s: %s", self._file, error.strerror)

    def _read(self) -> list[Published]:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=list[Published])
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            _log.warning("Earlier policies are lost, since %s can't be read: %s", self._file, error)
            return []
