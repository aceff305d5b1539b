"""The runs that conversations belong to."""

from collections import Counter
from collections.abc import Container, Mapping

import msgspec

from loopwarden.guard.errors import Killed
from loopwarden.guard.guard import Guard
from loopwarden.guard.run import Run
from loopwarden.model.bounded import trim
from loopwarden.model.event import MAIN_AGENT
from loopwarden.model.verdict import Verdict

MAX_AGENT_TYPES = 1024


def unused_name(name: str, uses: Counter[str], cap: int, taken: Container[str] = ()) -> str:
    """Twins that work side by side must not count as one agent repeating itself."""
    number = uses[name] + 1
    while number > 1 and f"{name}#{number}" in taken:
        number += 1
    uses[name] = number
    trim(uses, cap)
    return name if number == 1 else f"{name}#{number}"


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
        # The run may have agents from before a restart.
        return unused_name(agent_type, self._uses, MAX_AGENT_TYPES, taken=self.run.agents)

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
