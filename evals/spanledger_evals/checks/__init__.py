"""The built-in checks, and how they combine into a trial's result.

Start at `scoring`, which applies `tool_calls`, `constraints`, the user's evaluators and the `judge`.
"""
