"""Mocks of an agent's model and tools: scripted in a case, or recorded and replayed.

Start at `responder`, which chooses each reply. `server` exposes it over HTTP, and `client` calls it from the
agent's process.
"""
