"""What changed: runs by the values of a label, and the tools and errors that waste most."""

from collections.abc import Mapping

from loopwarden.archive.comparison import Period, compare, label_names, worst_waste
from loopwarden.archive.runs import fleet_names
from loopwarden.model.errors import quoted, suggestion
from loopwarden.server.console.parameters import Filters
from loopwarden.server.console.reads import Reads, attempt

MAX_LABELS = 200
MAX_GROUPS = 50
MAX_RANKED = 15


def compare_page(reads: Reads, asked: Mapping[str, str]) -> dict[str, object]:
    filters = Filters(asked)
    period, chosen = Period(*filters.period()), reads.within(asked.get("fleet"))

    def read() -> dict[str, object]:
        labels = chosen.query(label_names, MAX_LABELS)
        label = asked.get("label") or next(iter(labels), None)
        if label and label not in labels and len(labels) < MAX_LABELS:
            hint = f"; {suggestion(label, labels)}" if labels else ""
            filters.faults["label"] = f"No run has the label {quoted(label)}{hint}"
            label = next(iter(labels), None)
        groups, count = chosen.query(compare, label or "", period, MAX_GROUPS)
        narrowed = (label, asked["value"]) if label and "value" in asked else None
        tools, errors = chosen.query(worst_waste, narrowed, period, MAX_RANKED)
        return {
            "fleets": reads.query(fleet_names),
            "labels": labels,
            "options": [(name, name) for name in sorted(labels)],
            "label": label,
            "groups": groups,
            "more": count - len(groups),
            "narrowed": narrowed,
            "tools": tools,
            "errors": errors,
        }

    return {"found": attempt(read), "faults": filters.faults}
