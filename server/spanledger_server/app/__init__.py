"""Building and running the application. Start with `root.py`, then `serve.py`."""
