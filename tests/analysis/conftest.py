from tests.support.summaries import instance  # noqa: F401
