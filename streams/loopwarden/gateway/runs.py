"""The runs that conversations belong to."""

from collections import Counter
from collections.abc import Mapping

import msgspec

from loopwarden.guard.errors import Killed
from loopwarden.guard.guard import Guard
from loopwarden.guard.run import Run
from loopwarden.model.bounded import trim
from loopwarden.model.event import MAIN_AGENT
from loopwarden.model.verdict import Verdict

MAX_AGENT_TYPES = 1024


class HeldRun:
    """`is_named`: the caller has named it, and so decides where it begins and ends."""

    def __init__(self, guard: Guard, name: str, run: Run, *, is_named: bool) -> None:
        self.guard, self.name, self.run, self.is_named = guard, name, run, is_named
        self.conversations = 0
        self.has_person = False
        """A person has spoken in it."""
        self.out_of_money: Verdict | None = None
        """Its own budget has too little left for a call. That issues no kill, but is the end."""
        self._uses = Counter[str]()

    def label(self, labels: Mapping[str, str]) -> None:
        if not labels.items() <= self.run.local.labels.items():
            self.run.add_labels(labels)
            self.run.label()

    def unused_name(self, agent_type: str) -> str:
        """Conversations side by side must not count as one agent repeating itself."""
        self._uses[agent_type] += 1
        uses = self._uses[agent_type]
        trim(self._uses, MAX_AGENT_TYPES)
        name = agent_type if uses == 1 else f"{agent_type}#{uses}"
        while uses > 1 and name in self.run.agents:  # One from before a restart.
            uses = self._uses[agent_type] = uses + 1
            name = f"{agent_type}#{uses}"
        return name

    def begin_afresh(self) -> None:
        labels = self.run.local.labels
        self.run.end()
        self.run, self.out_of_money = self.guard.run(self.name, labels=labels).start(), None

    @property
    def killed(self) -> Killed | None:
        if self.run.local.stops:
            main = self.run.agents.get(MAIN_AGENT)
            if killed := self.run.killed or (main and main.killed):
                return killed
        if verdict := self.out_of_money:
            report = self.run.report()
            ended = msgspec.structs.replace(report, accomplished=False, why=verdict.reason)
            return Killed(verdict, ended)
        return None
