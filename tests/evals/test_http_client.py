import traceback

import pytest

from spanledger_common.errors import InvalidInputError
from spanledger_evals.http_client import redact_url


def test_redact_url_removes_userinfo_and_query():
    assert redact_url("https://ann:hunter2@example.com:8443/v1?key=hunter2") == "https://example.com:8443/v1"


@pytest.mark.parametrize(
    "url",
    [
        "htps://ann:hunter2@example.com/v1",
        "ann:hunter2@example.com/v1",
        "https:/ann:hunter2@example.com/v1",
        "https://ann:hunter2@example.com:0/v1",
        "https://ann:hunter2@[::1/v1",
        "https://ann:hunter2@example.com/v1\n",
        "https://ann:hunter2/v1",  # urlsplit's own error quotes the invalid port.
        "example.com/v1?key=hunter2",
    ],
)
def test_redact_url_error_omits_credentials_of_invalid_url(url):
    with pytest.raises(InvalidInputError, match="invalid URL: expected http") as error:
        redact_url(url)
    assert "hunter2" not in "".join(traceback.format_exception(error.value))
