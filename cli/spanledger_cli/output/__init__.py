"""Printing results and prompts.

Start at `terminal`, which escapes untrusted text. `rows` prints tables and JSON Lines, `run_timeline`
formats `run show`, and `confirm` prompts before a destructive command.
"""
