"""The policy and the signing key, on which every process must agree."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from loopwarden.doctor.diagnosis import Diagnosis, Observed
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import BadPolicy
from loopwarden.model.signing import NO_KEY, Signer
from loopwarden.policy.description import describe_budget
from loopwarden.policy.loading import load_policy
from loopwarden.policy.manual_shadows import active_shadows, describe_shadow
from loopwarden.policy.schema import Policy


def check_policy(path: Path | None, observed: Observed) -> Iterator[Diagnosis]:
    in_force = next(iter(observed.policies.values()), None)
    versions = observed.policy_versions | {n: p.version for n, p in observed.policies.items()}
    if len(set(versions.values())) > 1:
        fix = "give them the same --kafka and --namespace; if it has just changed, run this again"
        yield Diagnosis("policy", "fail", f"it differs: {_listed(versions)}", fix)
    elif in_force:
        yield Diagnosis("policy", "ok", f"version {in_force.version} is in force")
    written = None
    try:
        written = load_policy(path) if path else None
    except BadPolicy as error:
        fix = "correct it: a running process keeps its old policy, and a new one won't start"
        yield Diagnosis("policy", "fail", str(error), fix)
    if written and in_force and written.version != in_force.version:
        problem = f"{path} is version {written.version}, which is not in force"
        yield Diagnosis("policy", "warn", problem, f"loopwarden policy apply {path}")
    elif written:
        yield Diagnosis("policy", "ok", f"{path} is valid")
    if policy := in_force or written:
        yield from _policy_warnings(policy)


def _policy_warnings(policy: Policy) -> Iterator[Diagnosis]:
    if policy.base.mode != "enforce":
        problem = f"its mode is {policy.base.mode}, so rules stop nothing unless they set their own"
        yield Diagnosis("policy", "warn", problem, 'set mode = "enforce" when you trust the rules')
    for shadow in active_shadows(policy, now_ms()):
        fix = "`loopwarden shadow` lists manual shadows, and ends one with --end"
        yield Diagnosis("policy", "warn", f"a manual shadow is on: {describe_shadow(shadow)}", fix)
    enforced = any(
        not budget.advisory and budget.mode != "off"
        for settings in (policy.base, *policy.fleets.values())
        for budget in settings.budgets.values()
    )
    for name, budget in policy.base.budgets.items():
        if budget.advisory and budget.mode != "off" and not enforced:
            yield Diagnosis(
                "budgets",
                "warn",
                f"the budget {name} is not set, so it warns once and stops nothing",
                f"set limit_usd under [budgets.{name}] to what you mean to spend; "
                "`loopwarden policy init` starts a policy",
            )
        else:
            yield Diagnosis("budgets", "ok", f"{name}: {describe_budget(budget)}")


def check_keys(signer: Signer | None, observed: Observed, on_kafka: bool) -> Iterator[Diagnosis]:
    ids = observed.key_ids | ({"--signing-key": signer.key_id} if signer else {})
    if len(set(ids.values())) > 1:
        fix = "give every server and worker the same LOOPWARDEN_SIGNING_KEY"
        yield Diagnosis("signing", "fail", f"the keys differ: {_listed(ids)}", fix)
    elif NO_KEY in ids.values() and (on_kafka or observed.has_worker_key):
        problem = "there is no key, so any Kafka producer can kill, lift and approve"
        fix = "set LOOPWARDEN_SIGNING_KEY on servers, then on workers"
        yield Diagnosis("signing", "warn", problem, fix)
    elif on_kafka and not (observed.has_worker_key and len(ids) > 1):
        yield Diagnosis("signing", "skip", "comparing keys needs --url and --worker-metrics")
    elif len(ids) > 1:
        yield Diagnosis("signing", "ok", f"one key in: {', '.join(ids)}")


def _listed(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name} has {value}" for name, value in values.items())
