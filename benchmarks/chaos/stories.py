"""What the agents do, and the ledger of what must come of it."""

import threading
from dataclasses import dataclass
from random import Random

from loopwarden.model.clock import now_ms
from loopwarden.model.times import DAY, HOUR, MINUTE
from tests import simulation, spenders
from tests.simulation import faults, healthy, loops
from tests.simulation.healthy import LEAD
from tests.simulation.script import Script

FLEET_LIMIT_USD = 1000
LEASED_CALL_USD = 0.0005
POLICY = f'{simulation.POLICY}\n[budgets.fleet]\nper = "fleet"\nlimit_usd = {FLEET_LIMIT_USD}\n'
POLICY += spenders.policy(LEASED_CALL_USD)
SCRIPTED_MODEL = "scripted"
SCRIPTED_CALL_NANOS = 560_000
POLICY += f"\n[prices.{SCRIPTED_MODEL}]\ninput = 1\ncache_read = 0.1\noutput = 2\n"
LIVE_FLEET = "live"

# A person's kill has a route of its own, and a cycle through two runs is only confirmed live.
_NOT_RECORDED = (faults.killed_by_a_person.__name__, faults.deadlock_across_runs.__name__)


def backing_out(script):
    script.deserves("mutual_wait", "block")
    script.emit("wait", LEAD, to="critic")
    script.emit("wait", "critic", to=LEAD)
    script.emit("wait_end", "critic", to=LEAD)
    for event in script.events:
        event.ts = script.now


def beginning_afresh(script):
    loops.hopeless_retry(script)
    script.pause(600)
    script.emit("run_start", LEAD)
    script.look_up(LEAD)


def repeating_plans(script):
    """An outage may hold the producer up in one loop. With no times, that pause is a wait."""
    for _ in range(2):
        loops.repeated_plan(script)


def slow_deadlock(script):
    script.deserves("mutual_wait", "kill")
    script.think(LEAD)
    script.emit("wait", LEAD, to="critic")
    script.emit("wait", "critic", to=LEAD)


def five_failures(script):
    script.deserves("useless_retry", "kill")
    for _ in range(5):
        script.emit("tool_call", LEAD, tool=script.run, args={}, error="No such order")


_LIVE = (
    *(healthy.paging, healthy.taking_turns, healthy.asking_another_run, healthy.ordered_locks),
    *(repeating_plans, faults.deadlock, faults.deadlock_across_runs, beginning_afresh),
)


@dataclass
class AgentRun:
    """A run behind a guard or a gateway, as its agent saw it."""

    fleet: str
    run: str
    loops: bool
    calls: int = 0
    """Of the model."""
    stopped: str | None = None
    """What it was told."""
    was_held = False
    """A call was refused until the pipeline could confirm its budget."""


class Ledger:
    """Each method gives events to send, and notes what they deserve. Safe across threads."""

    def __init__(self):
        self.known = simulation.Simulation([], [], [], {})
        self.pairs = []
        """Two runs in a deadlock. Which is killed depends on whose partition is further on."""
        self.unreadable = []
        self.agent_runs = []
        self._lock = threading.Lock()

    def wave(self, seed):
        """Three hours of recorded fleets with every kind of fault, and live runs among them."""
        start = now_ms() - 4 * HOUR
        recorded = self._recorded(simulation.simulate(seed, len(healthy.BEHAVIOURS), start), seed)
        random, live = Random(seed), []
        for behaviour in _LIVE:
            begins = start + random.randrange(20 * MINUTE)
            live += self._play(behaviour, f"{behaviour.__name__}-{seed}", random, begins)
        events = sorted(recorded + live, key=lambda event: event.ts)
        _untimed(live)
        return events

    def live(self, behaviour, run, random):
        return _untimed(self._play(behaviour, run, random, 0))

    def skewed(self, name, random):
        """Two healthy teams and a looping one. In each, one agent's clock is a day out."""
        events = []
        for behaviour in (healthy.supervisor_and_workers, healthy.fan_out, loops.ping_pong):
            played = self._play(behaviour, f"skewed-{behaviour.__name__}-{name}", random, 0)
            agent = random.choice([LEAD, random.choice(played).agent])
            now, skew = now_ms(), random.choice((-DAY, DAY))
            for event in played:
                event.ts = now + skew * (event.agent == agent)
            events += played
        return events

    def note_agent(self, run):
        self.agent_runs.append(run)
        self._note([], [], [], {(run.fleet, run.run): run.calls * SCRIPTED_CALL_NANOS})

    def _play(self, behaviour, run, random, start):
        script = Script(LIVE_FLEET, run, random, start)
        script.emit("run_start", LEAD)
        behaviour(script)
        runs = [script, *script.siblings]
        events = sorted((event for one in runs for event in one.events), key=lambda e: e.ts)
        nanos = {(one.fleet, one.run): one.nanos for one in runs}
        if behaviour is faults.deadlock_across_runs:
            self.pairs.append({one.run for one in runs})
            self._note(events, [], [], nanos)
        else:
            self._note(events, script.faults, [one for one in runs if not one.faults], nanos)
        return events

    def _recorded(self, simulated, seed):
        """With fleets of its own, so that no earlier wave's verdict can pass for one of these."""

        def renamed(fleet):
            return fleet if fleet == faults.LIMITED_FLEET else f"{fleet}-{seed}"

        def kept(run):
            return not (run or "").startswith(_NOT_RECORDED)

        events = [event for event in simulated.events if kept(event.run)]
        for event in events:
            event.fleet, event.recorded = renamed(event.fleet), True
        scripts = [script for script in simulated.healthy if kept(script.run)]
        for script in scripts:
            script.fleet = renamed(script.fleet)
        planted = [f._replace(fleet=renamed(f.fleet)) for f in simulated.faults if kept(f.run)]
        nanos = {(renamed(f), run): n for (f, run), n in simulated.nanos.items() if kept(run)}
        self._note(events, planted, scripts, nanos)
        return events

    def _note(self, events, planted, scripts, nanos):
        with self._lock:
            self.known.events.extend(events)
            self.known.faults.extend(planted)
            self.known.healthy.extend(scripts)
            self.known.nanos.update(nanos)


def _untimed(events):
    for event in events:
        event.ts = None
    return events
