"""Clients for the console: an HTTP client with a session, and headless Chromium."""

import shutil
from contextlib import contextmanager
from html.parser import HTMLParser
from typing import override

import httpx
import pytest

SAME_ORIGIN_HEADERS = {"sec-fetch-site": "same-origin"}
_DISABLED_CHROMIUM_FEATURES = ("background-networking", "component-update", "sync", "quic", "gpu")


class ParsedPage(HTMLParser):
    """The text, links and tags of an HTML response."""

    def __init__(self, response):
        super().__init__()
        self.tags, self.links, self._text_parts = set(), [], []
        self.feed(response.text)
        self.text = " ".join("".join(self._text_parts).split())

    @override
    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if tag == "a" and name == "href"]

    @override
    def handle_data(self, data):
        self._text_parts.append(data)


class ConsoleClient(httpx.Client):
    """Keeps cookies and follows redirects. A relative URL is resolved against /t/TENANT/."""

    def __init__(self, tenant):
        self.origin = tenant.server.console
        home_url = f"{self.origin}/t/{tenant.name}/"
        super().__init__(base_url=home_url, follow_redirects=True, trust_env=False, verify=False, timeout=60)

    def get_page(self, url, expected_status=200):
        response = self.get(self.origin + url if url.startswith("/") else url)
        page = ParsedPage(response)
        assert response.status_code == expected_status, f"{url}: {page.text}"
        return page

    def submit_form(self, url, **fields):
        return self.post(
            self.origin + url if url.startswith("/") else url, data=fields, headers=SAME_ORIGIN_HEADERS
        )


def sign_in_client(tenant, role="auditor"):
    client = ConsoleClient(tenant)
    response = client.get(tenant.call_operation("console.link", role=role)[0]["url"], follow_redirects=False)
    assert response.status_code == 303
    return client


@contextmanager
def launch_chromium():
    """Yield a browser, or skip the test if Chromium or Playwright is not installed."""
    playwright = pytest.importorskip("playwright.sync_api")
    executable_path = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=executable_path,
            args=[f"--disable-{name}" for name in _DISABLED_CHROMIUM_FEATURES],
        )
        yield browser
        browser.close()
