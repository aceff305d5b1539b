"""A policy's text as it travels to guards, some of which may be of release 0.1.0."""

import tomllib
from dataclasses import fields
from functools import lru_cache
from typing import Any

from loopwarden.policy.loading import NAMED_SECTIONS, SECTIONS, WHOLE_TEXT, Table, key_name
from loopwarden.policy.schema import Settings
from loopwarden.policy.values import toml_value


@lru_cache(256)
def for_any_release(text: str) -> str:
    """0.1.0 refuses a key that it doesn't know. So newer keys are left out, and the whole text
    goes in a comment, where `parse_policy` finds it."""
    document = tomllib.loads(text)
    older = _older_layer(document)
    return text if older == document else f"{WHOLE_TEXT}{toml_value(text)}\n{toml_text(older)}"


def toml_text(document: Table) -> str:
    return "".join(f"{toml_value(key)} = {toml_value(value)}\n" for key, value in document.items())


def _older_layer(layer: Table) -> Table:
    older = _older(layer, Settings)
    for given, table in older.items():
        name = key_name(given)
        if name == "fleets":
            older[given] = {fleet: _older_layer(own) for fleet, own in table.items()}
        elif name in SECTIONS:
            older[given] = _older(table, SECTIONS[name])
        elif name in NAMED_SECTIONS:
            older[given] = {item: _older(own, NAMED_SECTIONS[name]) for item, own in table.items()}
    return older


def _older(table: Table, section: Any) -> Table:
    newer = {key.name for key in fields(section) if key.metadata.get("newer")}
    return {given: value for given, value in table.items() if key_name(given) not in newer}
