"""Analysis of stored telemetry: summaries, prices, reports, failure attribution and alerts.

`summaries` reduces each run to rows in ClickHouse, which `reports`, `alerts` and `canary` query.
`attribution` classifies a failed run from its audit events. Start with `reports`.
"""
