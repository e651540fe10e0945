"""Running the agent under test: as a shell `command`, an HTTP `endpoint` or a Python `function`.

Start at `interface`, which all three implement. `receiver` collects a trial's telemetry and serves its mocks.
Each worker process imports this package, so this file imports nothing.
"""
