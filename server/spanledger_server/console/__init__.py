"""The web console: server-rendered HTML pages that get all their data from operations.

Start with `app.py`, which routes a request through `security.py` and `sign_in.py` to a handler in `pages/`.
`page_context.py` shows how to add a page. The Jinja templates are in `templates/`.
"""
