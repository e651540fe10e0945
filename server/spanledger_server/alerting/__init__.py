"""Schedules alert evaluation, log verification and notification delivery. Start with `monitor.py`."""
