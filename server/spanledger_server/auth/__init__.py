"""Tenants, tokens, roles and sessions. Start with `authenticator.py`."""
