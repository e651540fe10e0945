"""Deleting the erasable parts of entries, on schedule (`retirement`) or on request (`erasure` for a run, and
`person_erasure`).

Each first appends a retirement entry that lists the parts, and `purge` then deletes the bytes. `late_events`
applies erasures to events that arrive later, and `peer_sync` copies them from peer logs. `links` logs the
delegations that holds and extended periods follow.
"""
