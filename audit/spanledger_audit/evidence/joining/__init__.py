"""The join, which turns records into runs. Its result does not depend on their order.

Start with `runs.join_partition` and `runs._build_run`, which call these steps in order:

1. `membership` assigns each record to a run. The remaining steps handle one run at a time.
2. `duplicates` removes the copies of each event, and sorts the events by time. `emitters` then revises
   the events of coding agents with what the run's other records show, such as who decided.
3. `decisions.deduplicate_decisions` removes the decisions that a framework reported more than once.
4. `calls` groups the reports that describe the same tool call.
5. `effects` merges each group into an Effect, and drops the calls that only paused for approval.
6. `decisions.attach_decisions` links decisions to effects, by decision id, call id or span. It gets those
   that were made outside the run from `citations`.
7. `effects` drops the calls that were denied and did not run, adds those that were allowed and have no
   result, and links verifications by version.
8. `ancestors` finds each effect's agent and user, `delegations` which agent passed work to which, and
   `runs` the run's ending and outcome.
9. `plain_roots` adds what a root span above the agent shows.

Commits are built like effects, from events of type `commit`. The join produces no findings, but `checks`
sees only the effects and links that it produces.

The package is not named `join`, because `spanledger_audit.evidence.join` is a documented function.
"""
