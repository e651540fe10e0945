"""The `spanledger eval` commands. Start at `run`.

`run`, `candidates`, `case_sets`, `releases` and `maintenance` define commands. They share `options` (the
option decorators), `setup` (options to harness objects) and `reporting` (report files and exit codes).
"""
