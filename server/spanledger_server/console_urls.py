"""Builds the console's URLs, relative to its origin."""

from urllib.parse import quote, urlencode

SIGN_IN_PATH = "/sign-in"


def build_page_url(tenant: str, path: str = "", /, **query: object) -> str:
    """Return the URL of the page `path` of `tenant`.

    A `query` value of None is omitted. An empty value is kept, since it selects rows that lack the value.
    """
    parameters = {name: value for name, value in query.items() if value is not None}
    return f"/t/{tenant}/{path}" + (f"?{urlencode(parameters)}" if parameters else "")


def build_run_url(tenant: str, run_id: str) -> str:
    if run_id in (".", ".."):  # a browser resolves these in a path, even when they are percent-encoded
        return build_page_url(tenant, "run", id=run_id)
    return build_page_url(tenant, f"runs/{quote(run_id, safe='')}")
