"""Checks joined runs for contradictions in their evidence, and for violations of a tenant's rules.

Start with `checker.check`. It evaluates every effect and every declared commit, with one of three results:
findings, a reason why the evidence is inconclusive, or neither, which means that it was authorized. If a
rule could apply to an inconclusive effect, the effect is listed as `unjudged`, and the check does not pass.
`applicability` decides that for an effect whose command or arguments are not fully known.

Each kind of finding comes from one module:

    authorization   denied_but_executed, approval_missing, decision_missing, approval_expired, self_approval,
                    arguments_changed, identity_changed, resource_changed, policy_version_mismatch
    checker         approval_reused, unverified_commit, conflicting_duplicate
    sequences       sequence_gap

`approval_reused` and `sequence_gap` can involve several runs, so they are computed after the last run.

`findings` has the result types, and `rules` has the tenant's rules. `completeness` uses the findings to count
the runs whose evidence is complete.
"""
