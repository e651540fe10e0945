"""Time every command, API route and page on a real server, with a small store and one ten times as large.

__main__.py runs the steps in queries.py, evals.py and administration.py on a store from store.py.
"""
