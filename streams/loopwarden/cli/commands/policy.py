from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias, cast

import msgspec
import typer

from loopwarden.cli import options
from loopwarden.cli.connecting import Endpoint, Operator
from loopwarden.cli.options import argument, option, was_typed, with_shared_options
from loopwarden.cli.output import print_lines, print_note, print_result
from loopwarden.client.http import HttpClient
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError, printable, quoted, suggestion
from loopwarden.model.times import format_instant
from loopwarden.policy.changes import change_lines
from loopwarden.policy.description import describe
from loopwarden.policy.history import Published
from loopwarden.policy.listing import settings_json, settings_lines, template
from loopwarden.policy.loading import load_policy, parse_policy
from loopwarden.policy.manual_shadows import active_shadows, describe_shadow, shadow_to_json
from loopwarden.policy.names import SeenNames, names_of, unseen_names
from loopwarden.policy.schema import Policy

if TYPE_CHECKING:
    from loopwarden.client.kafka import KafkaClient

Target: TypeAlias = "HttpClient | KafkaClient"

NAMES_SECONDS = 30.0

group = typer.Typer(help="Write, check and publish a policy.", no_args_is_help=True)

File = Annotated[Path, typer.Argument(help="The policy, a TOML file.", metavar="FILE")]
NewFile = Annotated[Path, typer.Argument(help="Where to write it; - prints it.", metavar="[FILE]")]
AnyFile = Annotated[Path | None, argument("A TOML file.", "[FILE]")]
DryRun = Annotated[bool, option("--dry-run", "Show what would change, and publish nothing.")]


@group.command()
def init(file: NewFile = Path("loopwarden.toml")) -> None:
    """Write a policy that shows every key with its default. It never overwrites a file."""
    if str(file) == "-":
        print(template(), end="")
        return
    try:
        with file.open("x", encoding="utf-8") as new:
            new.write(template())
    except FileExistsError:
        raise LoopwardenError(f"{file} exists already; name another file") from None
    except OSError as error:
        raise LoopwardenError(f"can't write {file}: {error.strerror}") from None
    print(printable(f"Wrote {file}. First set limit_usd in its two budgets, by removing the #."))


@group.command()
@with_shared_options
def check(
    endpoint: Endpoint,
    file: AnyFile = None,
    fleet: options.Fleet = None,
    policy: options.PolicyFile = None,
    as_json: options.Json = False,
) -> None:
    """Check a file and explain it. With no file, explain the policy that is in force."""
    if file or (policy and not was_typed(endpoint.context, "url", "kafka")):
        found = load_policy(file or policy)
    else:
        found = endpoint.client().policy()
    now = now_ms()
    shadows = [s for s in active_shadows(found, now) if fleet is None or s.fleet in (None, fleet)]
    settings = found.for_fleet(fleet)
    head = {"version": found.version, "fleet": fleet, "brakes": [*map(shadow_to_json, shadows)]}
    notes = (f"Manual shadow: {describe_shadow(shadow)}" for shadow in shadows)
    lines = _heading(found, fleet), *notes, *settings_lines(settings)
    print_result(as_json, head | settings_json(settings), *lines)


@group.command()
@with_shared_options
def apply(operator: Operator, endpoint: Endpoint, file: File, dry_run: DryRun = False) -> None:
    """Show what a policy changes, and publish it to a server or to Kafka.

    A bad one is refused, and the old one stays. Names that no event has had are warned of.
    """
    _publish(load_policy(file), _target(endpoint), operator, dry_run)


@group.command()
@with_shared_options
def history(endpoint: Endpoint, as_json: options.Json = False) -> None:
    """List the versions that have been in force, latest first, with what each changed."""
    versions = _history(_target(endpoint))
    for number, published in reversed(list(enumerate(versions))):
        when = "earlier" if published.ts is None else format_instant(published.ts)
        lines = [f"{published.version}  {when}{'  (in force)' * (number == len(versions) - 1)}"]
        if number:
            before, after = (parse_policy(one.toml) for one in versions[number - 1 : number + 1])
            lines += change_lines(before, after)[1:]
        print_result(as_json, published.to_json(), *lines)


@group.command()
@with_shared_options
def rollback(
    operator: Operator,
    endpoint: Endpoint,
    version: Annotated[str | None, argument("From `policy history`.", "[VERSION]")] = None,
    dry_run: DryRun = False,
) -> None:
    """Put an earlier policy back: the one before this one, unless you name a version."""
    target = _target(endpoint)
    versions = _history(target)
    if version is None and len(versions) < 2:
        raise LoopwardenError(f"no policy is known from before {versions[-1].version}")
    texts = {published.version: published.toml for published in versions}
    wanted = versions[-2].version if version is None else version.strip()
    if wanted not in texts:
        raise LoopwardenError(f"no version {quoted(wanted)} is kept; {suggestion(wanted, texts)}")
    _publish(parse_policy(texts[wanted]), target, operator, dry_run)


def _target(endpoint: Endpoint) -> Target:
    return cast(Target, endpoint.client())


def _history(target: Target) -> list[Published]:
    if not isinstance(target, HttpClient):
        return target.policy_history()
    return [Published.from_json(v) for v in target.call("GET", "/v1/policy/history")["versions"]]


def _seen_names(target: Target) -> SeenNames:
    if not isinstance(target, HttpClient):
        return target.recent_names()
    answer = target.call("GET", "/v1/policy/names", seconds=NAMES_SECONDS)
    return msgspec.convert(answer["names"], SeenNames)


def _publish(policy: Policy, target: Target, operator: Operator, dry_run: bool) -> None:
    """It asks no question, so that a script can run it."""
    old = target.policy()
    print_lines(*change_lines(old, policy))
    for warning in _warnings(policy, target):
        print_note(f"Warning: {warning}")
    if dry_run:
        print_lines("Nothing was published, since this is a dry run.")
        return
    if isinstance(target, HttpClient):
        operator.act("/v1/policy", "PUT", toml=policy.text)
    else:
        target.publish(policy, action=operator.signature())
    print_lines("Published.", *describe(policy))
    if policy.version != old.version:
        print_lines(f"To undo it: loopwarden policy rollback {old.version}")


def _warnings(policy: Policy, target: Target) -> list[str]:
    try:
        return unseen_names(policy, _seen_names(target)) if names_of(policy) else []
    except LoopwardenError as error:  # A policy may be what mends an outage.
        return [f"the names in this policy were not checked: {error}"]


def _heading(policy: Policy, fleet: str | None) -> str:
    if fleet in policy.fleets:
        return f"Policy {policy.version}, for the fleet {fleet}"
    whom = f"the fleet {fleet}, which has no section" if fleet else "fleets with no section"
    named = f" (--fleet shows {', '.join(policy.fleets)})" if policy.fleets else ""
    return f"Policy {policy.version}, for {whom}{named}"
