"""Turning production runs into reviewed cases, and keeping versioned sets of cases.

The audit log is the only storage. Start at `steps`, the entries that are logged. `ledger` replays them into
the candidates and sets of `state`, and appends new ones.
"""
