"""The `/docs` page of a real server, in Chromium."""

import json
import subprocess
import sys

import pytest

from tests.browser import browser  # noqa: F401


@pytest.fixture
def url(shop, each_store):
    shop()
    each_store.publish("t", "2024-01-10")
    command = [sys.executable, "-m", "featurestore", "serve", "t", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()


@pytest.mark.slow
def test_the_page_follows_a_new_publication_and_can_send_a_request(url, shop, each_store, browser):  # noqa: F811
    page, elsewhere = browser.new_page(), []
    page.on("request", lambda request: request.url.startswith((url, "data:")) or elsewhere.append(request.url))

    def read(build):
        page.goto(f"{url}/docs")
        assert build in page.locator(".info .title").text_content()
        page.get_by_text("The features of one row, or of a batch").click()
        return page.locator(".responses-inner .example").first.text_content()

    assert "twice" not in read(each_store.pipeline("t").build)
    each_store.publish(build := shop(twice={"transform": "formula", "expr": "spend * 2"}), "2024-01-10")
    assert "twice" in read(build)
    page.get_by_role("button", name="Try it out").click()
    page.locator("textarea").fill(json.dumps({"row": {"customer": "a", "amount": 1}, "at": "2024-01-10"}))
    with page.expect_response(f"{url}/features") as sent:
        page.get_by_role("button", name="Execute").click()
    assert (sent.value.json()["build"], sent.value.json()["features"]["twice"]) == (build, 10.0)
    assert elsewhere == []
