"""The signed audit log, its verifier, and what can be concluded from its records.

Start with `log.AuditLog`, which writes a tenant's log, `store.reader.LogReader`, which reads it, and
`verify`, which checks it. `events` defines an audit event, and `evidence` joins events into runs and checks
them. `model` has the entry format, which docs/audit-format.md specifies, and `tlog` the Merkle tree.
"""
