"""What people do: kills, lifts, shadow, erasure, approvals, policy. 202 is stored, not judged."""

import time
from typing import TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from loopwarden.archive.runs import archived_names
from loopwarden.model.actions import Action, Answer, Forget, Kill, Lift, NewPolicy, Release, Shadow
from loopwarden.model.errors import HttpError
from loopwarden.policy.manual_shadows import shadow_to_json
from loopwarden.server.access.callers import caller
from loopwarden.server.access.views import policy_for
from loopwarden.server.operators.service import LiftResult
from loopwarden.server.refusal import json_response
from loopwarden.server.services import services
from loopwarden.server.stream import policy_json

A = TypeVar("A", bound=Action)

MAX_ACTION_BYTES = 512 << 10
CATCH_UP_SECONDS = 2.0
NAMES_SECONDS = 15.0
router = APIRouter()


async def _read_action(request: Request, kind: type[A]) -> A:
    """A person's action, which no page of another site can have sent."""
    if request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise HttpError(403, "actions from pages of other sites are refused")
    # A form can't send this type, and a script of another site needs a consent that we never give.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HttpError(415, "an action needs the header Content-Type: application/json")
    async with services(request).bodies.read(request, MAX_ACTION_BYTES) as body:
        try:
            action = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=kind)
        except (ValueError, RecursionError) as error:
            raise HttpError(400, f"the body is not as this route takes it: {error}"[:300]) from None
    if (name := caller(request).name) and action.by != name:
        action.by = f"{name} ({action.by})"  # Only the token's name is proven.
    return action


@router.post("/v1/kills")
async def kill(request: Request) -> Response:
    asked = await _read_action(request, Kill)
    verdict = await services(request).operators.kill(asked, caller(request))
    return json_response({"verdict": verdict and verdict.to_json()}, 200 if verdict else 202)


@router.post("/v1/lifts")
async def lift(request: Request) -> Response:
    asked = await _read_action(request, Lift)
    return _lifted(await services(request).operators.lift(asked, caller(request)))


@router.post("/v1/incidents/{incident}/false-alarm")
async def false_alarm(request: Request, incident: str) -> Response:
    asked = await _read_action(request, Action)
    await services(request).operators.false_alarm(incident, asked, caller(request))
    return json_response({"incident": incident, "false_alarm": True})


@router.post("/v1/brakes")
async def shadow(request: Request) -> Response:
    asked = await _read_action(request, Shadow)
    shadow, lifted = await services(request).operators.shadow(asked, caller(request))
    return _lifted(lifted, brake=shadow_to_json(shadow))


@router.post("/v1/brakes/end")
async def release(request: Request) -> Response:
    asked = await _read_action(request, Release)
    ended = await services(request).operators.release(asked, caller(request))
    return json_response({"brake": shadow_to_json(ended)})


@router.post("/v1/forget")
async def forget(request: Request) -> Response:
    asked = await _read_action(request, Forget)
    return json_response({"runs": await services(request).operators.forget(asked, caller(request))})


def _lifted(result: LiftResult, **more: object) -> Response:
    lists = {name: [v.to_json() for v in verdicts] for name, verdicts in result._asdict().items()}
    return json_response({**more, **lists}, 202 if result.pending else 200)


@router.get("/v1/approvals")
async def list_approvals(
    request: Request, fleet: str | None = None, run: str | None = None
) -> Response:
    who = caller(request)
    if fleet:
        who.require(fleet)
    waiting = services(request).hub.approvals(fleet or None, run or None)
    found = [approval for approval in waiting if who.has(approval.fleet)]
    return json_response({"approvals": [approval.to_json() for approval in found]})


@router.get("/v1/approvals/{approval}")
async def get_approval(request: Request, approval: str) -> Response:
    found = services(request).operators.approval(approval, caller(request))
    return json_response({"approval": found.to_json()})


@router.post("/v1/approvals/{approval}")
async def answer(request: Request, approval: str) -> Response:
    asked = await _read_action(request, Answer)
    outcome = await services(request).operators.answer(approval, asked, caller(request))
    return json_response(
        {"approval": outcome.to_json()}, 202 if outcome.status == "waiting" else 200
    )


@router.get("/v1/policy")
async def get_policy(request: Request) -> Response:
    shown = policy_for(caller(request).fleets, services(request).hub.policy)
    return json_response(policy_json(shown))


@router.get("/v1/policy/history")
async def policy_history(request: Request) -> Response:
    caller(request).require(None)
    versions = await run_in_threadpool(services(request).backend.policy_history)
    return json_response({"versions": [published.to_json() for published in versions]})


@router.get("/v1/policy/names")
def seen_names(request: Request) -> Response:
    caller(request).require(None)
    if (archiving := services(request).archiving) is None:
        return json_response({"names": services(request).backend.recent_names()})
    archiving.catch_up(CATCH_UP_SECONDS)
    deadline = time.monotonic() + NAMES_SECONDS
    return json_response({"names": archiving.ask(lambda a: archived_names(a.database), deadline)})


@router.put("/v1/policy")
async def apply_policy(request: Request) -> Response:
    caller(request).require(None)
    asked = await _read_action(request, NewPolicy)
    return json_response(policy_json(await services(request).operators.apply_policy(asked)))
