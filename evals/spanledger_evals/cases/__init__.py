"""Eval cases: their format (`model`), loading and selecting them (`suite`), and `generation` of new ones."""
