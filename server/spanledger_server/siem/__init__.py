"""The audit log as a feed for a SIEM. Start with `feed.py`."""
