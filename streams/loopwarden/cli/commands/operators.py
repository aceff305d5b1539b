"""The commands with which a person acts on a deployment."""

from collections.abc import Iterable
from typing import Annotated, Any
from urllib.parse import quote

from loopwarden.cli.connecting import Operator
from loopwarden.cli.options import Fleet, Json, argument, option, was_typed
from loopwarden.cli.output import print_note, print_result
from loopwarden.model.approval import Approval
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError, counted
from loopwarden.model.times import format_duration
from loopwarden.model.verdict import Verdict, describe_target
from loopwarden.policy.manual_shadows import describe_shadow, shadow_from_json

ERASING_SECONDS = 600.0

Agent = Annotated[str | None, option("--agent", "Only this agent and its descendants.", "NAME")]
Since = Annotated[str | None, option("--since", "Only what is newer: 90m, or a time.", "TIME")]
Label = Annotated[str | None, option("--label", "Every run with this label.", "NAME=VALUE")]
RuleName = Annotated[str | None, option("--rule", "The rule, such as no_progress.", "NAME")]
Force = Annotated[bool, option("--force", "Even if the target has sent no recent event.")]

NOT_JUDGED = (
    "Stored, but not in effect yet: the workers are down or behind, "
    "or their signing key is not the server's."
)


def kill(
    operator: Operator,
    run: Annotated[str | None, argument("The run.", "[RUN]")] = None,
    fleet: Fleet = None,
    agent: Agent = None,
    everything: Annotated[bool, option("--all", "Every run of --fleet, new ones too.")] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Stop a run, one of its agents or a whole fleet."""
    if everything and (run or agent or not fleet):
        raise LoopwardenError("--all needs --fleet, and takes no run or agent")
    if not (run or everything):
        raise LoopwardenError("name the run to kill, or give --fleet NAME --all")
    target = {"fleet": fleet, "run": run, "agent": agent, "all": everything, "force": force}
    fields = operator.act("/v1/kills", **target)["verdict"]
    if fields is None:
        print_note(NOT_JUDGED)
    else:
        verdict = Verdict.from_json(fields)
        undo = f"To undo it: loopwarden lift {verdict.id}"
        print_result(as_json, fields, f"{describe_target(verdict)}: {verdict.reason}", undo)


def lift(
    operator: Operator,
    verdict: Annotated[str | None, argument("A verdict or an incident.", "[ID]")] = None,
    rule: RuleName = None,
    fleet: Fleet = None,
    run: Annotated[str | None, option("--run", "All that stands in this run.", "NAME")] = None,
    since: Since = None,
    as_json: Json = False,
) -> None:
    """Lift a verdict, or all those of a run or a rule. With none named, list what stands."""
    if was_typed(operator.context, "verdict", "rule", "run", "since", "why"):
        target = {"verdict": verdict, "rule": rule, "fleet": fleet, "run": run, "since": since}
        _print_lifted(operator.act("/v1/lifts", **target), as_json)
    elif standing := operator.get("/v1/verdicts", fleet=fleet, run=run)["verdicts"]:
        _print_verdicts(standing, as_json)
        print_note("Nothing was lifted. Name an ID, --run or --rule.")
    else:
        print_note("No verdict stands.")


def shadow(
    operator: Operator,
    fleet: Fleet = None,
    rule: RuleName = None,
    duration: Annotated[str, option("--for", "How long.", "TIME")] = "2h",
    end: Annotated[bool, option("--end", "Enforce again now.")] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Put a fleet or a rule in shadow for a time, and lift its stops. With neither, list them."""
    if not was_typed(operator.context, "fleet", "rule", "duration", "end", "why"):
        _list_shadows(operator, as_json)
    elif end:
        answer = operator.act("/v1/brakes/end", fleet=fleet, rule=rule)
        print_result(as_json, answer, "The manual shadow is off.")
    else:
        answer = operator.act("/v1/brakes", fleet=fleet, rule=rule, duration=duration, force=force)
        described = describe_shadow(shadow_from_json(answer["brake"]))
        print_result(as_json, answer, f"Manual shadow on: {described}.")
        if not as_json:
            _print_lifted(answer, as_json)


def _list_shadows(operator: Operator, as_json: bool) -> None:
    now = now_ms()
    active = [s for s in operator.get("/v1/policy")["brakes"] if shadow_from_json(s).until > now]
    for fields in active:
        print_result(as_json, fields, describe_shadow(shadow_from_json(fields)))
    if not active:
        print_note("No manual shadow is on. To set one, give --fleet or --rule.")


def approve(
    operator: Operator,
    request: Annotated[str | None, argument("The request.", "[ID]")] = None,
    deny: Annotated[bool, option("--deny", "Refuse the call.")] = False,
    fleet: Fleet = None,
    run: Annotated[str | None, option("--run", "List only this run's.", "NAME")] = None,
    as_json: Json = False,
) -> None:
    """Grant or deny one call that waits for a person. With no ID, list those that wait."""
    if request:
        path = f"/v1/approvals/{quote(request.strip(), safe='')}"
        found = [operator.act(path, status="denied" if deny else "granted")["approval"]]
        if found[0]["status"] == "waiting":
            print_note("The answer is stored, and has not been passed on yet.")
    elif was_typed(operator.context, "request", "deny", "why"):
        raise LoopwardenError("name the request to answer; `loopwarden approve` lists them")
    else:
        found = operator.get("/v1/approvals", fleet=fleet, run=run)["approvals"]
    for fields in found:
        print_result(as_json, fields, *_describe(Approval.from_json(fields)))
    if not found:
        print_note("No call is waiting.")


def _describe(approval: Approval) -> list[str]:
    waited = format_duration(max(0, now_ms() - approval.asked))
    state = f"waiting for {waited}" if approval.status == "waiting" else approval.status
    return [
        f"{approval.id}  {state}  {approval.fleet}/{approval.run} {approval.agent}",
        f"    {approval.tool or 'a call'} {approval.args or ''}",
        *([f"    {approval.text}"] if approval.text else []),
    ]


def forget(
    operator: Operator,
    run: Annotated[str | None, argument("The run.")] = None,
    label: Label = None,
    fleet: Fleet = None,
    as_json: Json = False,
) -> None:
    """Erase agents' text, for a run or for every run with a label.

    Counts, costs and incidents stay, and verdicts still stand. It can't be undone.
    """
    # An exported LOOPWARDEN_LABEL must not make the bare command erase anything.
    if bool(run) == was_typed(operator.context, "label"):
        raise LoopwardenError("name what to forget: either a run or --label NAME=VALUE")
    target = {"run": run} if run else {"label": label}
    answer = operator.act("/v1/forget", "POST", ERASING_SECONDS, fleet=fleet, **target)
    print_result(as_json, answer, f"Erased the text of {counted(answer['runs'], 'run')}.")
    if not as_json:
        print_note("With Kafka, its topics keep their records until those expire.")


def _print_verdicts(verdicts: Iterable[dict[str, Any]], as_json: bool, prefix: str = "") -> None:
    for fields in verdicts:
        verdict = Verdict.from_json(fields)
        what = f"{verdict.id}  {verdict.action:5} {verdict.rule}  {describe_target(verdict)}"
        print_result(as_json, fields, prefix + what)


def _print_lifted(answer: dict[str, Any], as_json: bool) -> None:
    _print_verdicts(answer["lifted"], as_json, "Lifted ")
    _print_verdicts(answer["pending"], as_json, "Lifting ")
    if answer["pending"]:
        print_note(NOT_JUDGED)
