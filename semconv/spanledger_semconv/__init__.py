"""Spanledger's OpenTelemetry conventions, and the helpers that an agent uses to emit them.

- `recorder`: start here. `Recorder` creates a `run.Run` for each task and exports its events.
- `attributes`: the attribute keys and enum values, as defined in registry/.
- `digest`: the digest that binds a decision to the arguments of a tool call.
- `_outbox`: stores events until the collector acknowledges them.

This package is installed into agents without the rest of Spanledger, and runs on Python 3.11. This module
imports nothing, so a program that needs only the constants does not load the OpenTelemetry SDK.
"""
