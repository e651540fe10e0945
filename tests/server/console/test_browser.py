"""The console in headless Chromium."""

import pytest

from spanledger_cli.demo.fleet import BASELINE_VERSION, REGRESSED_SERVICE, REGRESSED_VERSION
from spanledger_server.console.app import discover_pages
from tests.support.console import launch_chromium
from tests.support.server import run_spanledger


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def page(browser, fleet):
    """A signed-in page. The test fails on a script error, a CSP violation or a request to another origin."""
    page, errors = browser.new_page(base_url=f"{fleet.server.console}/t/{fleet.name}/"), []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(fleet.server.console) or errors.append(request.url)
    )
    page.goto(fleet.call_operation("console.link")[0]["url"])
    yield page
    page.close()
    assert errors == []


def test_navigation_from_overview_to_failed_run_downloads_valid_proof(page, fleet, tmp_path):
    assert "code=" not in page.url
    page.locator(".notice", has_text=f"{REGRESSED_SERVICE} {REGRESSED_VERSION} regressed").get_by_role(
        "link"
    ).click()
    page.get_by_role("heading", name=f"{BASELINE_VERSION} → {REGRESSED_VERSION}").wait_for()
    assert "worse" in page.locator("tr", has_text="Success").inner_text()

    run_link = page.locator("#failed-runs tr", has_text="Tool execution").get_by_role("link").first
    run_id = run_link.inner_text()
    run_link.click()
    page.get_by_role("heading", name=run_id).wait_for()
    assert page.locator("#waterfall .span.bad").count() and page.locator("#chain .step.bad").count()

    with page.expect_download() as download_info:
        page.get_by_role("link", name="Download proof").click()
    proof_path = tmp_path / download_info.value.suggested_filename
    download_info.value.save_as(proof_path)
    key = fleet.call_operation("audit.key")[0]["key"]
    assert f"audit verify {proof_path.name} --key '{key}'" in page.locator("#chain pre").text_content()
    assert run_id in proof_path.read_text()
    run_spanledger("audit", "verify", proof_path, "--key", key)
    proof_path.write_text(proof_path.read_text().replace("failure", "success"))
    run_spanledger("audit", "verify", proof_path, "--key", key, code=1)


def test_label_form_records_correction_and_keeps_history(page, fleet):
    (run,) = fleet.call_operation("report", name="runs", has="failure", order="+started", limit=1)
    page.goto(f"runs/{run['run']}")
    for failure_class, note in (
        ("environment", "The disk was full"),
        ("verifier", "No, the check was wrong"),
    ):
        page.get_by_text("Correct the label").click()
        page.get_by_label("Failure class").select_option(failure_class)
        page.get_by_label("Note").fill(note)
        page.get_by_role("button", name="Record the correction").click()
        page.get_by_text(note).wait_for()
    assert "The disk was full" in page.locator("#attribution").inner_text()
    assert fleet.call_operation("report", name="runs", run=run["run"])[0]["failure_class"] == "verifier"


def test_keyboard_shortcuts_navigate_and_toggle_theme(page):
    page.locator(".plot a[tabindex='0']").first.focus()
    initial_tooltip = page.locator(".tooltip").first.inner_text()
    page.keyboard.press("ArrowLeft")
    assert page.locator(".tooltip").first.inner_text() not in ("", initial_tooltip)

    page.keyboard.type("gr")
    page.wait_for_url("**/runs")
    second_run_id = page.locator("tbody a").nth(1).inner_text()
    page.keyboard.type("jjjk\n")
    page.wait_for_url(f"**/runs/{second_run_id}")

    light_background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.keyboard.type("t/sim-ops-0001\n")
    page.wait_for_url("**/runs/sim-ops-0001")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light_background


def test_pages_fit_375_pixel_viewport(page):
    page.set_viewport_size({"width": 375, "height": 700})
    for path in (
        *(definition.path for definition in discover_pages() if definition.menu_item),
        "runs/sim-ops-0001",
    ):
        page.goto(f"./{path}")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, path
