"""A real browser, which fails a test on a script's error or a request to another place."""

import shutil
from contextlib import contextmanager

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
ATTACK = "</script><img src=x onerror=alert(1)>🦆"

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the path")


@contextmanager
def opened(url, **options):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, trouble = playwright.chromium.launch(executable_path=CHROMIUM).new_page(**options), []
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: request.url.startswith(url) or trouble.append(request))
        page.goto(url)
        yield page
        assert not trouble
