"""Erasure, retention, witnessing and backups. Start with `erasure.py` or `retention.py`."""
