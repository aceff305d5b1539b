"""A tool that needs a person's approval ran without a grant for those arguments."""

import msgspec

from loopwarden.detect.digest import UNKNOWN
from loopwarden.detect.findings import Finding
from loopwarden.detect.issuing import evidence, issue
from loopwarden.detect.rule import RunRule
from loopwarden.detect.run import LiveRun, Step
from loopwarden.detect.state import RuleState, memo
from loopwarden.model.approval import answers, granter_of, grants
from loopwarden.model.bounded import trim
from loopwarden.model.verdict import TOOL

MAX_REQUESTS = 256


class ApprovalRequest(msgspec.Struct, array_like=True, gc=False):
    event: str
    agent: str
    tool: str | None
    subject: int
    answer: str | None = None
    """The event that granted or denied it."""
    granted: bool = False
    granter: str | None = None


class ApprovalsState(RuleState):
    name = "approvals"
    requests: list[ApprovalRequest] = msgspec.field(default_factory=list)


def _request(run: LiveRun, step: Step) -> None:
    requests = memo(run.state.memos, ApprovalsState).requests
    requests.append(ApprovalRequest(step.id, step.agent.name, step.event.tool, step.digest.subject))
    _tidy(run, requests)


def _answer(run: LiveRun, step: Step) -> None:
    event = step.event
    requests = memo(run.state.memos, ApprovalsState).requests
    subject, unanswered = step.digest.subject, (r for r in requests if r.answer is None)
    fits = (
        r for r in unanswered if answers(event, r.event, r.tool, subject in (UNKNOWN, r.subject))
    )
    request = next(fits, None)
    if request is None and event.tool and all(r.event != event.ref for r in requests):
        request = ApprovalRequest(event.ref or step.id, event.to or "", event.tool, subject)
        requests.append(request)
    if request is None:
        return
    request.answer, request.granter = step.id, granter_of(event)
    request.granted = grants(event, request.agent if run.is_judged(request.agent) else None)
    _tidy(run, requests)


def _judge_call(run: LiveRun, step: Step) -> None:
    event = step.event
    needed = run.settings.needs_approval(event.tool or "")
    if not (needed or run.state.asking) or not step.judged:
        return
    requests = memo(run.state.memos, ApprovalsState).requests
    if event.status == "refused":
        # The guard has given up waiting, so a late grant opens nothing.
        for request in requests:
            if request.event == event.ref:
                request.answer, request.granted = step.id, False
        _tidy(run, requests)
        return
    asked = [request for request in requests if request.tool == event.tool]
    for request in asked:
        known = UNKNOWN not in (request.subject, step.digest.subject)
        granted = request.granted and request.granter != event.agent
        if granted and (not known or request.subject == step.digest.subject):
            # Spent, but remembered, so that the same grant sent again opens nothing.
            request.granted = False
            _tidy(run, requests)
            return
    if needed:
        _stop(run, step, asked)


def _stop(run: LiveRun, step: Step, asked: list[ApprovalRequest]) -> None:
    same = [request for request in asked if request.subject == step.digest.subject]
    if same:
        why = (
            "its request was still open" if same[-1].answer is None else "no grant was left for it"
        )
    else:
        why = "approval was asked for other arguments" if asked else "nobody was asked"
    trail = [event for r in (same or asked)[-4:] for event in (r.event, r.answer or "")]
    finding = Finding(
        rule="unapproved_action",
        action="kill",
        scope="run",
        subject=step.agent.name if run.shared else "",
        event=step.id,
        evidence=evidence(run, [*trail, step.id]),
        reason=f"{step.agent.name} ran {step.event.tool}, which needs a person's approval; {why}.",
        advice=f"{step.event.tool} needs a person's approval for each exact call. Ask first.",
        extra={TOOL: step.event.tool or ""},
    )
    issue(run, finding, step.agent, even_if_killed=True)


def _tidy(run: LiveRun, requests: list[ApprovalRequest]) -> None:
    if len(requests) > MAX_REQUESTS:
        settled = [r for r in requests if r.answer is not None and not r.granted]
        requests.remove((settled or requests)[0])
    run.state.asking = [r.agent if r.answer is None else "" for r in requests if _is_open(r)]
    trim(run.state.asking, MAX_REQUESTS)


def _is_open(request: ApprovalRequest) -> bool:
    return request.answer is None or request.granted


RULE = RunRule(
    "unapproved_action",
    {"approval_request": _request, "approval": _answer, "tool_call": _judge_call},
)
