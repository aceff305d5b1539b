"""Claude Code's hook input, as events."""

import glob
from pathlib import Path
from typing import Any

from loopwarden.model.event import MAIN_AGENT, USER, Event
from loopwarden.model.parse import parse_event
from loopwarden.policy.adapted import FLEET
from loopwarden.wire.clients import plain_args
from loopwarden.wire.loose import as_string, mappings
from loopwarden.wire.senders import HARNESS
from loopwarden.wire.turns import text_of

_NOTICES = ("<task-notification>", "<cross-session-message")
_BY_PERSON = ("The user doesn't want to", "The user stopped this", "[Request interrupted by user")


class HookInput:
    def __init__(self, given: dict[str, Any], session: str) -> None:
        self._given, self.session = given, session
        self.name = self._text("hook_event_name")
        self.tool = self._text("tool_name")
        self.call_id = self._text("tool_use_id")
        agent_id = self._text("agent_id")
        self.agent = f"agent-{agent_id}" if agent_id else MAIN_AGENT
        self.parent = MAIN_AGENT if agent_id else None
        self.agent_type = self._text("agent_type") or self.agent
        self.labels = {"session": session}

    def _text(self, name: str) -> str:
        value = self._given.get(name)
        return value if isinstance(value, str) else ""

    @property
    def begins_turn(self) -> bool:
        """Claude Code submits its own notices as prompts too. A channel's message is a person's."""
        prompt = self._text("prompt").lstrip()
        is_own = self._text("source") == "system" and not prompt.startswith("<channel ")
        return self.name == "UserPromptSubmit" and not (is_own or prompt.startswith(_NOTICES))

    @property
    def batch(self) -> list["HookInput"]:
        """Each call of a `PostToolBatch`, as the `PostToolUseFailure` that it would be.

        One that no other hook has reported never ran: it was invalid, or it was denied.
        """
        calls = self._given.get("tool_calls") if self.name == "PostToolBatch" else None
        failures = []
        for call in mappings(calls):
            error = text_of(call.get("tool_response"))
            outcome = {"error": error, "is_interrupt": error.startswith(_BY_PERSON)}
            given = {**self._given, **call, **outcome, "hook_event_name": "PostToolUseFailure"}
            failures.append(HookInput(given, self.session))
        return [failure for failure in failures if failure.call_id and failure.tool]

    @property
    def transcript(self) -> Path | None:
        """The file with this agent's model calls."""
        if own := self._text("agent_transcript_path"):
            return Path(own).expanduser()
        if not (path := self._text("transcript_path")):
            return None
        main = Path(path).expanduser()
        if not self.parent:
            return main
        folder, name = main.with_suffix("") / "subagents", f"{self.agent}.jsonl"
        if (folder / name).exists():
            return folder / name
        return next(folder.glob(f"workflows/**/{glob.escape(name)}"), None)

    def events(self) -> list[Event]:
        match self.name:
            case "UserPromptSubmit" if self.begins_turn:
                return [self._event("run_start"), self._user_message()]
            case "UserPromptSubmit":
                notice = {"agent_type": None, "parent": None, "text": self._text("prompt")}
                return [self._event("message", agent=HARNESS, to=self.agent, **notice)]
            case "PostToolUseFailure" if self._given.get("is_interrupt"):
                return [self._user_message()]
            case "PostToolUseFailure":
                return [self.call(error=self._text("error"), status="error")]
            case "PostToolUse":
                return [self.call(result=self._result())]
            case "SubagentStart" if self.parent:
                return [self._event("agent_start")]
            case "SubagentStop" if self.parent:
                return [self._event("agent_end")]
        return []

    def call(self, **outcome: object) -> Event:
        args = self._given.get("tool_input")
        args = plain_args(self.tool, args) if isinstance(args, dict) else args
        return self._event("tool_call", tool=self.tool, args=args, **outcome)

    def _result(self) -> str | None:
        """A command's output is unwrapped, so that a short "still running" reads as one."""
        response = self._given.get("tool_response")
        if isinstance(response, dict) and "stdout" in response:
            parts = (response.get(name) for name in ("stdout", "stderr", "backgroundTaskId"))
            return "\n".join(str(part) for part in parts if part)
        if isinstance(response, dict) and "agentId" in response:
            response = response.get("content", response)  # without its ever-changing token counts
        return None if response is None else as_string(response)

    def _user_message(self) -> Event:
        return Event(kind="message", fleet=FLEET, run=self.session, agent=USER, to=self.agent)

    def _event(self, kind: str, **fields: object) -> Event:
        who = {"agent": self.agent, "agent_type": self.agent_type, "parent": self.parent}
        place = {"fleet": FLEET, "run": self.session, "labels": self.labels}
        return parse_event({"kind": kind, **place, **who, **fields})
