"""The telemetry for `spanledger demo`: one example `agent` on the OpenTelemetry SDK, and a simulated `fleet`.

The demo's steps are in `spanledger_cli.commands.demo`.
"""
