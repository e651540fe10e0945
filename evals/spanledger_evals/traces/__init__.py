"""Turns an agent's telemetry into the `Trace` that checks read.

Start at trial.py for the types. telemetry.py builds traces from OTLP, and stored_runs.py from the audit log.
Both use the same dialects, join and domain rules as the audit commands and the reports.
"""
