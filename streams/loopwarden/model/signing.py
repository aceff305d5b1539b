"""Proves that a person's event came through a server, and was meant for where it arrived."""

import hmac

import msgspec

from loopwarden.model.errors import BadRecord, LoopwardenError
from loopwarden.model.event import Event
from loopwarden.model.times import MINUTE

PEOPLES_KINDS = frozenset({"operator", "approval"})
MIN_KEY_LENGTH = 32
MAX_SIGNATURE_AGE = 5 * MINUTE
"""A run drops a repeat by its id, but doesn't remember ids for ever."""
SIGNATURE_FIELD = "signature"
NO_KEY = "none"
_KEY_ID_LENGTH = 8


class Signer:
    """With no key it signs nothing and accepts everything."""

    def __init__(self, key: str | None = None, namespace: str = "") -> None:
        """`key` may be several, parted by commas: the first signs, and each is accepted."""
        keys = [] if key is None else [part.strip() for part in key.split(",")]
        if any(len(part) < MIN_KEY_LENGTH for part in keys):
            raise LoopwardenError(
                f"a signing key needs {MIN_KEY_LENGTH} characters or more, and no comma; "
                "make one with `openssl rand -hex 32`"
            )
        self._keys = [part.encode(errors="surrogateescape") for part in keys]
        self._namespace = namespace

    @property
    def has_key(self) -> bool:
        return bool(self._keys)

    @property
    def key_id(self) -> str:
        """Tells keys apart: the end of an empty event's signature, too short to sign with."""
        signed = self.sign(Event(kind="custom"), 0)
        return "".join((signed.extra or {}).values())[-_KEY_ID_LENGTH:] or NO_KEY

    def sign(self, event: Event, now: int) -> Event:
        if not self._keys:
            return event
        signature = self._signature(self._keys[0], event, now)
        return msgspec.structs.replace(
            event, extra={**(event.extra or {}), SIGNATURE_FIELD: signature}
        )

    def check(self, event: Event, arrival: int) -> None:
        """Raises `BadRecord`. It uses no clock, so that a replay of the log decides the same."""
        if not self._keys or event.kind not in PEOPLES_KINDS:
            return
        given = (event.extra or {}).get(SIGNATURE_FIELD, "")
        stamp = given.removeprefix("v1,").partition(",")[0]
        if not (given.isascii() and stamp.isdigit() and len(stamp) < 16):
            raise BadRecord(
                f"a signing key is set, and this {event.kind} event is not signed; "
                "people act through a server that has the key"
            )
        valid = (self._signature(key, event, int(stamp)) for key in self._keys)
        if not any(hmac.compare_digest(given, signature) for signature in valid):
            raise BadRecord("its signature was made for another event or with another signing key")
        if abs(arrival - int(stamp)) > MAX_SIGNATURE_AGE:
            raise BadRecord("it was signed over 5 min from its arrival: a replay, or a wrong clock")

    def _signature(self, key: bytes, event: Event, signed: int) -> str:
        extra = {
            name: value for name, value in (event.extra or {}).items() if name != SIGNATURE_FIELD
        }
        fields = {**msgspec.structs.asdict(event), "extra": extra}
        # Without the empty ones, so that a field that is added later breaks no signature.
        given = {name: value for name, value in fields.items() if value not in (None, {})}
        content = msgspec.json.encode([self._namespace, signed, given], order="sorted")
        return f"v1,{signed},{hmac.digest(key, content, 'sha256').hex()}"
