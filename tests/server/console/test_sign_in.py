"""Sign-in, sessions, and the validation of a request's origin."""

import pytest

from spanledger_server.auth.roles import Caller
from spanledger_server.auth.sessions import MAX_SESSIONS_PER_TOKEN, SessionStore
from tests.support.console import SAME_ORIGIN_HEADERS, ConsoleClient, ParsedPage, sign_in_client
from tests.support.server import parse_rows


def test_sign_in_link_is_single_use_and_differs_from_session_cookie(tenant):
    link = tenant.get_output("console")
    code = link.partition("code=")[2]
    first_client, second_client = ConsoleClient(tenant), ConsoleClient(tenant)
    second_client.head(link)  # as a link checker does

    response = first_client.get(link, follow_redirects=False)
    cookie = response.headers["set-cookie"]
    assert response.headers["location"] == f"/t/{tenant.name}/"
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and code not in cookie
    assert "auditor" in first_client.get_page("alerts").text

    assert "has been used" in second_client.get_page(link, 401).text
    second_client.get_page("alerts", 401)
    assert code not in tenant.server.log_text


def test_serve_prints_sign_in_link_with_public_url(ledger):
    ledger.write_settings('[listen]\nconsole_url = "https://ledger.example.com"')
    with ledger.start_server() as server:
        path = server.sign_in_url.removeprefix("https://ledger.example.com")
        proxy_headers = {"host": "ledger.example.com"}
        response = server.client.get(path, headers=proxy_headers)
        cookie = response.headers["set-cookie"]
        assert response.headers["location"] == "/t/default/"
        assert cookie.startswith("__Host-") and "Secure" in cookie

        page = server.client.get(
            "/t/default/connect", headers=proxy_headers | {"cookie": cookie.partition(";")[0]}
        )
        assert server.http in page.text and "Bearer" not in page.text  # ingest needs no token yet
    assert "no server is running" in ledger.run_command("console", code=1).stderr


def test_session_store_expires_sessions_and_limits_them_per_token():
    now = [0]
    sessions = SessionStore(600, lambda: now[0])
    other_secret = sessions.issue_secret(Caller("other", token_id="a"))
    own_secrets = [
        sessions.issue_secret(Caller("owner", token_id="b")) for _ in range(MAX_SESSIONS_PER_TOKEN + 1)
    ]
    now[0] = 599
    assert (
        sessions.get_caller(other_secret)
        and sessions.get_caller(own_secrets[1])
        and not sessions.get_caller(own_secrets[0])
    )
    now[0] = 600
    assert not sessions.get_caller(other_secret)


def test_token_revocation_ends_session_and_invalidates_link(tenant):
    token, client = tenant.create_token("viewer", subject="sre@example.com"), ConsoleClient(tenant)
    assert "Sign in Your token" in client.get_page("alerts", 401).text  # with no error message
    response = client.submit_form(f"/sign-in?next=/t/{tenant.name}/alerts", token=f" {token}\n")
    assert response.url.path.endswith("/alerts") and "sre@example.com" in response.text
    assert token not in str(dict(client.cookies))
    unused_link = parse_rows(tenant.server.post_api("console.link", token))[0]["url"]

    tenant.server.call_operation("token.revoke", token=token)
    assert "revoked" in client.get_page("alerts", 401).text
    assert "revoked" in ConsoleClient(tenant).get_page(unused_link, 401).text


def test_sign_out_invalidates_session_on_server(tenant):
    client = sign_in_client(tenant)
    saved_cookies = dict(client.cookies)
    client.submit_form("/sign-out")
    client.cookies = saved_cookies
    client.get_page("alerts", 401)


def test_sign_in_requires_viewer_role_and_link_cannot_escalate_it(tenant):
    server = tenant.server
    for token in (tenant.ingest_token, server.create_token("sql"), server.create_token("operator")):
        assert ConsoleClient(tenant).submit_form("/sign-in", token=token).status_code == 403
        assert server.post_api("console.link", token).status_code == 403
        page = ConsoleClient(tenant).get("alerts", headers={"authorization": f"Bearer {token}"})
        assert page.status_code == 403
    assert ConsoleClient(tenant).submit_form("/sign-in", token="slt_wrong").status_code == 401
    assert server.post_api("console.link", tenant.create_token("viewer"), role="auditor").status_code == 403


def test_sign_in_redirects_only_within_callers_tenant(tenant):
    token, client = tenant.create_token("viewer"), ConsoleClient(tenant)
    home_url = f"/t/{tenant.name}/"
    for next_url in ("https://example.com/", "//example.com/", "/t/default/", f"{home_url}\r\nx: y"):
        response = client.post(
            f"{client.origin}/sign-in",
            params={"next": next_url},
            data={"token": token},
            headers=SAME_ORIGIN_HEADERS,
            follow_redirects=False,
        )
        assert response.headers["location"] == home_url


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"origin": "https://example.com"},
        {"origin": "null"},
        {"origin": "http://localhost:1"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_console_rejects_cross_site_form(fleet, headers):
    client = sign_in_client(fleet)
    assert client.post(f"{client.origin}/sign-out", headers=headers).status_code == 403
    client.get_page("alerts")
    assert client.post(f"{client.origin}/sign-out", headers={"origin": client.origin}).status_code == 200
    client.get_page("alerts", 401)


def test_console_allows_cross_site_navigation_but_not_embedding(tenant):
    client = sign_in_client(tenant)
    for destination, status in (("document", 200), ("image", 403), ("iframe", 403), ("empty", 403)):
        headers = {"sec-fetch-site": "cross-site", "sec-fetch-dest": destination}
        assert client.get("alerts", headers=headers).status_code == status


def test_console_rejects_unknown_host_header(tenant):
    link, client = tenant.call_operation("console.link")[0]["url"], sign_in_client(tenant)
    for host in ("example.com", "localhost.example.com", "[oops", ""):
        for url in (link, "alerts", f"{client.origin}/t/{tenant.name}"):
            response = client.get(url, headers={"host": host}, follow_redirects=False)
            assert response.status_code in (400, 403) and "example.com" not in response.text + str(
                response.headers
            )
    assert "Overview" in ConsoleClient(tenant).get_page(link).text


def test_root_path_serves_console_to_browser_and_sql_to_other_clients(tenant):
    client = ConsoleClient(tenant)
    assert "Sign in" in ParsedPage(client.get(client.origin, headers={"accept": "text/html"})).text
    assert client.get(client.origin).json()["error"]["kind"] == "unauthenticated"
