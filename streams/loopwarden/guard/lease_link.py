"""Carries a wallet's claims and grants. Its threads start with the first lease."""

import threading
from functools import partial

from loopwarden.client import CAUGHT_UP, Client
from loopwarden.client.replica import Outage, reconnecting
from loopwarden.guard.judge import LocalJudge, log
from loopwarden.model.clock import monotonic_ms, now_ms
from loopwarden.model.errors import cause_of
from loopwarden.model.lease import Grant
from loopwarden.runtime.backoff import Backoff

POLL_SECONDS = 0.25
LINGER_SECONDS = 0.002
RETURN_SECONDS = 2.0


class LeaseLink:
    def __init__(self, client: Client, judge: LocalJudge, closed: threading.Event) -> None:
        self._client, self._judge, self._closed = client, judge, closed
        self._wallet, self._changed = judge.wallet, judge.wallet_changed
        self._listening, self._returned = threading.Event(), threading.Event()
        self._started = self._returning = self._cannot_listen = self._cannot_send = False

    def start(self) -> None:
        """Call it under the lock."""
        if not self._started:
            self._started = True
            for work in (self._listen, self._send):
                threading.Thread(target=work, name="loopwarden-leases", daemon=True).start()

    def give_back(self, in_signal_handler: bool = False) -> None:
        """Before the process ends. A handler may have interrupted whoever holds a lock."""
        self._returning = True
        if not in_signal_handler:
            self._changed.set()
        if self._listening.is_set() and not self._wallet.is_cut_off:
            self._returned.wait(RETURN_SECONDS)
        self._wallet.is_cut_off = True

    def _listen(self) -> None:
        judge, wallet = self._judge, self._wallet
        follow = partial(self._client.grants, judge.fleet, wallet.process)
        for item in reconnecting(follow, self._closed):
            if isinstance(item, Grant):
                with judge.lock:
                    wallet.take(item, monotonic_ms())
            elif item is CAUGHT_UP:
                self._cannot_listen = False
                self._listening.set()
            elif isinstance(item, Outage):
                self._cannot_listen = True
                if item.is_new and judge.following:  # Else the guard has said why already.
                    log.warning("No budget can be leased: %s", cause_of(item.error))
            wallet.is_cut_off = self._cannot_listen or self._cannot_send
            self._changed.set()

    def _send(self) -> None:
        """Not before it has heard from a pipeline that leases: 0.1.0 would judge the claims."""
        backoff = Backoff(longest=1.0)
        while not self._closed.wait(LINGER_SECONDS):
            self._changed.wait(POLL_SECONDS)
            self._changed.clear()
            if not self._listening.is_set():
                continue
            try:
                self._send_due()
            except Exception as error:
                if not self._cannot_send and self._judge.following:
                    log.warning("No lease can be renewed: %s", cause_of(error))
                self._wallet.is_cut_off = self._cannot_send = True
                backoff.wait(self._closed)
            else:
                backoff.reset()
            if self._returning and self._wallet.is_empty:
                self._returned.set()

    def _send_due(self) -> None:
        wallet = self._wallet
        with self._judge.lock:
            if self._returning:
                wallet.close()
            due = wallet.claims(monotonic_ms())
        if due:
            for _, event in due:
                event.ts = now_ms()
            self._client.send([event for _, event in due])
            self._cannot_send, wallet.is_cut_off = False, self._cannot_listen
            with self._judge.lock:
                wallet.logged((claim for claim, _ in due), monotonic_ms())
            self._changed.set()
