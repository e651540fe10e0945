"""The command functions. Each parses its options, calls server operations and prints the result.

`spanledger_cli.main.COMMANDS` maps each command name to its function and its one-line summary. The function's
docstring follows that summary in `--help`, so it does not repeat it. `access` is a short example.
"""
