"""A real TensorBoard server in a headless browser, for the tests and the docs' pictures."""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def find_browser() -> str | None:
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def tensorboard(logdir: Path | str, width: int = 1500, height: int = 1100) -> Iterator[Page]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = [f"--logdir={logdir}", "--host=127.0.0.1", f"--port={port}", "--load_fast=false"]
    server = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options])
    try:
        _wait_until(lambda: _is_listening(port))
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=find_browser(), args=_OFFLINE)
            page = browser.new_page(viewport={"width": width, "height": height})
            page.set_default_timeout(90_000)
            address = f"http://127.0.0.1:{port}/"
            listing = f"{address}data/plugins_listing"
            _wait_until(lambda: page.request.get(listing).json()["histograms"]["enabled"])
            time.sleep(2)  # The first run is listed before all are read.
            page.goto(address)
            yield page
    finally:
        server.terminate()
        server.wait()


def open_tab(page: Page, name: str) -> None:
    page.locator(f'.plugin-name[data-plugin-id="{name}"]').first.click()


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def _wait_until(ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 120
    while not ready():
        if time.monotonic() > deadline:
            raise TimeoutError("TensorBoard did not come up with histograms.")
        time.sleep(0.5)
