"""Alert rules, their evaluation, their persistent state, and delivery by webhook.

Start with `rules`. `rises`, `thresholds` and `findings` each evaluate one kind of rule to a `RuleResult`.
`state` turns results into notifications, and `webhook` sends them. The server schedules all of this.
"""
