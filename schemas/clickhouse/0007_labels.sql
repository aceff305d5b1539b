-- An attempt that changes a label counts for the value under which it wasted most steps, and
-- otherwise for the last. An agent that falls back to another model was stuck on the first.
CREATE OR REPLACE VIEW attempt_label_rows AS
SELECT key, label, argMax(given, rank) AS value
FROM (
    SELECT run_key + attempt AS key, label, given, _block_number AS rank
    FROM attempt_rows ARRAY JOIN mapKeys(labels) AS label, mapValues(labels) AS given
    UNION ALL
    SELECT run_key + attempt AS key, toString(name), toString(given),
        bitShiftLeft(count(), 42) + toUInt64(toUnixTimestamp64Milli(max(ts)))
    FROM waste_rows ARRAY JOIN mapKeys(labels) AS name, mapValues(labels) AS given
    GROUP BY key, name, given
)
GROUP BY key, label;

CREATE OR REPLACE VIEW runs_by_label AS
SELECT
    toDate(first_ts) AS day, fleet, label, value,
    count() AS runs,
    countIf(a.warned) AS warned,
    countIf(a.stuck) AS stuck,
    sum(a.spent_usd) AS spent_usd,
    sum(a.wasted_usd) AS wasted_usd,
    countIf(a.spent_usd > 0) AS costed_runs
FROM attempts AS a
INNER JOIN attempt_label_rows AS l ON sipHash64(fleet, run) + attempt = l.key
GROUP BY day, fleet, label, value;
