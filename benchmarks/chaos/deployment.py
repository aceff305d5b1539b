"""What both kinds of deployment share: a server, traffic, and reading the outcome."""

import tempfile
import time
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import ExitStack, closing, suppress
from decimal import Decimal
from itertools import count
from pathlib import Path
from random import Random

import httpx

from benchmarks.chaos import agents, checks, stories
from benchmarks.chaos.traffic import PATIENCE_SECONDS, Feed, Listener, insist
from loopwarden.client.http import HttpClient
from loopwarden.model.clock import now_ms
from loopwarden.model.event import Event
from loopwarden.model.money import NANOS_PER_USD
from loopwarden.policy.loading import parse_policy
from tests import spenders
from tests.server.running import Process
from tests.support import wait_until
from tests.worker.cluster import free_port

WAVES_PER_FEED = 1000
POTS = 2000
SETTLING_SECONDS = 90
"""The 12 s until a deadlock's kill, with room for a busy machine."""


class Deployment(ABC):
    deck: dict[str, int]
    """The methods that are faults, and how often each comes in a pass."""

    namespace = None

    def __init__(self, seed, logs):
        """The output of each process ends up in the folder `logs`."""
        self._logs = logs
        self.random = Random(seed)
        self.ledger = stories.Ledger()
        self.outcome = checks.Outcome()
        self.faults = []
        """Those that have been played."""
        self.names = map(str, count())
        self.feeds, self.listeners = [], []
        self.stack = ExitStack()
        self._spenders = None
        self._seed = seed
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        with ExitStack() as failing:
            failing.push(self.stack)
            self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory("-chaos")))
            self.policy = self.folder / "policy.toml"
            self.policy.write_text(stories.POLICY)
            self.start()
            failing.pop_all()
        return self

    def __exit__(self, *failure):
        self.stack.close()

    @abstractmethod
    def start(self):
        """Sets `client`, and starts the server, the feeds and the listeners."""

    @abstractmethod
    def recover(self):
        """Until events are being judged again."""

    @abstractmethod
    def drain(self):
        """Until all that was sent has been judged."""

    @abstractmethod
    def read_verdicts(self):
        """Into the outcome."""

    def own(self, thing):
        return self.stack.enter_context(closing(thing))

    def keep_log(self, name, read, checked=True):
        path = self._logs / f"{name}-{time.strftime('%H%M%S')}-{next(self.names)}.log"

        @self.stack.callback
        def keep():
            path.write_text(log := read())
            if checked:
                self.outcome.logs[path.name] = log

    def feed(self, client):
        first_seed = (self._seed * 10 + len(self.feeds)) * WAVES_PER_FEED
        self.feeds.append(Feed(client, self.ledger, first_seed))

    def listen(self, url, namespace=None):
        self.listeners.append(self.own(Listener(url, namespace)))

    def start_spenders(self):
        """Eight guards reserve each call, on the ways in that the listeners have. One is killed."""
        urls = [listener.url for listener in self.listeners]
        plan = [True] * POTS, stories.LEASED_CALL_USD, 1.0, self.namespace
        self._spenders = self.own(spenders.Spenders(self.folder, urls, *plan, dies_in=1))

    def _stop_spenders(self):
        if not (eight := self._spenders):
            return
        pot = max(eight.count("call"), default=0)
        wait_until(lambda: eight.count("call")[pot + 1], "the next pot", PATIENCE_SECONDS)
        eight.close()
        calls = eight.count("call")
        print(f"Calls from pots of {spenders.CALLS_A_POT}: {[calls[n] for n in sorted(calls)]}")
        self.outcome.lease_problems = list(eight.problems())

    def http_client(self):
        return self.own(HttpClient(self.url))

    def send(self, events):
        insist(self.client.send, events)

    def story(self, behaviour):
        return self.ledger.live(behaviour, f"{behaviour.__name__}-{next(self.names)}", self.random)

    def start_server(self, folder, *arguments):
        self.server = server = Process(folder, (*arguments, "--policy", self.policy), self.port)
        self.keep_log("server", lambda: server.log)
        self.stack.callback(self.server.kill)
        wait_until(lambda: _has_started(server), "the server to start", PATIENCE_SECONDS)
        self.server.wait_for_start()
        self.own(self.server.http)

    def check_server(self):
        if self.server.process.poll() is not None:
            self.outcome.crashes.append(f"the server:\n{self.server.log[-3000:]}")

    def duplicate_events(self):
        self.random.choice(self.feeds).repeat()

    def skew_a_clock(self):
        self.send(self.ledger.skewed(next(self.names), self.random))

    def observe(self):
        for feed in self.feeds:
            feed.finish()
        self._stop_spenders()
        self.drain()
        deadline = time.monotonic() + SETTLING_SECONDS
        while self._unsettled() and time.monotonic() < deadline:
            time.sleep(1)
        # The ledger doesn't know the events that guards make.
        known = f"fleet != '{spenders.FLEET}' AND NOT startsWith(fleet, '{agents.FLEETS}')"
        rows = self.sql(f"SELECT fleet, run, id FROM events WHERE {known}")
        self.outcome.archived = list(map(tuple, rows))
        totals = self.sql("SELECT fleet, run, toString(sum(charged_usd)) FROM events GROUP BY ALL")
        nanos = {(f, r): int(Decimal(usd) * NANOS_PER_USD) for f, r, usd in totals}
        leased = sum(nanos.pop(key) for key in list(nanos) if key[0] == spenders.FLEET)
        self.outcome.archived_nanos = nanos
        self._audit_budgets()
        self.outcome.budget_nanos[None] -= leased
        self.check_server()

    def sql(self, query, page=5000):
        rows = []
        while len(rows) % page == 0:
            paged = f"SELECT * FROM ({query}) ORDER BY ALL LIMIT {page} OFFSET {len(rows)}"
            answer = wait_until(lambda q=paged: self._current(q), "the archive", PATIENCE_SECONDS)
            if not answer["rows"]:
                break
            rows += answer["rows"]
        return rows

    def _current(self, query):
        response = self.server.http.post("/v1/sql", json={"query": query})
        if response.status_code != 503:
            assert response.status_code == 200, response.text
            return response.headers["Loopwarden-Archive"] == "current" and response.json()
        return None

    def _standing(self):
        def answer():
            with suppress(httpx.HTTPStatusError):
                return [self.server.verdicts()]

        return wait_until(answer, "the server to know what stands", PATIENCE_SECONDS)[0]

    def _unsettled(self):
        """Timers have yet to fire, or a verdict is on its way to somebody."""
        self.read_verdicts()
        self.outcome.standing = {
            "the server": {v["id"] for v in self._standing() if v["action"] == "kill"},
            **{f"a listener on {x.url}": checks.standing_kills(x.heard[:]) for x in self.listeners},
        }
        waited_for = (
            checks.every_loop_has_its_verdict,
            checks.the_pipeline_agrees_with_guards,
            checks.everyone_knows_what_stands,
        )
        return any(any(check(self.ledger, self.outcome)) for check in waited_for)

    def _audit_budgets(self):
        """Spends each budget's whole limit, so that its block tells what it had counted before."""
        limit = parse_policy(stories.POLICY).base.budgets["global"].limit_usd
        fleets = {fleet: fleet for fleet, _ in self.ledger.known.nanos}
        counted = Counter()
        # Recordings and live runs have separate accounts, which together hold all of the spend.
        for payers, usd, scope in (
            ({None: "audit"}, limit, "global"),
            (fleets, stories.FLEET_LIMIT_USD, "fleet"),
        ):
            for recorded in (True, False):
                counted.update(self._audit(payers, usd, scope, recorded))
        self.outcome.budget_nanos = dict(counted)

    def _audit(self, payers, usd, scope, recorded):
        name = f"audit-{scope}-{recorded}"
        call = {"kind": "llm_call", "run": name, "id": name, "cost_usd": usd, "ts": now_ms()}
        self.send([Event(fleet=fleet, recorded=recorded, **call) for fleet in payers.values()])
        query = (
            f"SELECT if(scope = 'global', NULL, fleet), spent_usd FROM verdicts "
            f"WHERE event = '{name}' AND scope = '{scope}' AND action = 'block'"
        )

        def counted():
            spent = {fleet: round((sum_ - usd) * NANOS_PER_USD) for fleet, sum_ in self.sql(query)}
            return payers.keys() <= spent.keys() and {fleet: spent[fleet] for fleet in payers}

        return wait_until(counted, f"the {scope} budget", PATIENCE_SECONDS)


def _has_started(server):
    return "Listening on" in server.log or server.process.poll() is not None
