"""Derives the views `runs` and `tool_calls`, and the price table, from the logs and the stored model calls.

Start at log_summarizer.py. It loads runs with run_loader.py, and builds their rows with run_row.py.
"""
