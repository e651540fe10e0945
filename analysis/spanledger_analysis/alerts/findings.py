"""Evaluation of alert rules of the kind `findings`."""

import math
from collections.abc import Collection
from datetime import datetime, timedelta

from spanledger_analysis.alerts.model import MAX_EXAMPLES, Breach, RuleResult
from spanledger_analysis.alerts.rules import FindingsRule
from spanledger_storage import ClickHouse

_QUERY = f"""
SELECT ServiceName AS service, arrayJoin(arrayDistinct(Findings)) AS kind, count() AS run_count,
    topK(1)(Version)[1] AS version, toUnixTimestamp(min(Received)) AS oldest_received,
    groupArraySorted({MAX_EXAMPLES})((Timestamp, Run)).2 AS examples
FROM runs
WHERE Tenant = {{tenant:String}} AND notEmpty(Findings) AND toUnixTimestamp(Received) >= {{since:Int64}}
GROUP BY service, kind
"""


class FindingsEvaluator:
    """Evaluates one `FindingsRule`, and tracks when each finding was first seen.

    An approval can arrive after its effect, so a finding fires only after it has persisted for
    `rule.settle_seconds`.
    """

    def __init__(self, rule: FindingsRule) -> None:
        self._rule = rule
        self._first_seen: dict[tuple[str, str], datetime] = {}  # keyed by (finding kind, run id)

    def evaluate_rule(
        self,
        clickhouse: ClickHouse,
        tenant: str,
        firing_groups: Collection[str],
        last_evaluated: datetime,
        now: datetime,
    ) -> RuleResult:
        """Return one breach for each service and finding kind in the recent runs of `tenant`.

        Runs are selected by receive time. The window extends back to `last_evaluated`, so that an outage
        hides no finding.
        """
        rule = self._rule
        settled_before = now - timedelta(seconds=rule.settle_seconds)
        since = min(
            now - timedelta(hours=rule.hours), last_evaluated - timedelta(seconds=rule.settle_seconds)
        )
        rows = clickhouse.select_rows(_QUERY, {"tenant": tenant, "since": int(since.timestamp())})
        rows = [row for row in rows if not rule.findings or row["kind"] in rule.findings]
        example_keys = [(row["kind"], run) for row in rows for run in row["examples"]]
        self._first_seen = {key: self._first_seen.get(key, now) for key in example_keys}
        breaches = []
        for row in rows:
            group, kind = f"{row['service']}: {row['kind']}", row["kind"]
            is_settled = (
                group in firing_groups
                or row["oldest_received"] <= settled_before.timestamp()
                or any(self._first_seen[kind, run] <= settled_before for run in row["examples"])
            )
            subject = "run has" if row["run_count"] == 1 else "runs have"
            detail = f"{row['run_count']:,} recent {subject} the finding {kind}."
            breaches.append(Breach(group, detail, tuple(row["examples"]), row["version"], is_settled))
        resolution_details = dict.fromkeys(
            firing_groups, f"No run in the last {rule.hours} h has this finding."
        )
        return RuleResult(
            tuple(breaches), cleared=resolution_details, ttl_seconds=0 if breaches else math.inf
        )
