"""The installed launcher, driven in a real browser."""

import csv
import shutil
import socket
from contextlib import contextmanager
from urllib.parse import urlparse

import psutil
from conftest import launch, needs
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = needs("Chromium", CHROMIUM)
expect.set_options(timeout=20_000)

PAGES = {
    "Attacks": "share a rank",
    "Victims and defenses": "worst of the attacks",
    "Transfer": "marks white-box cells",
    "Trade-offs": "joined into a curve",
    "Gallery": "Difference ×",
    "Head to head": "images that both attacks have",
    "Runs": "Download CSV",
    "Reported in the papers": "as their authors report them",
}


@contextmanager
def browsing(workspace):
    """A page on a new server, the server's process, and the host of every request that the page makes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        launch("leaderboard", "--port", port, "--workspace", workspace) as server,
        sync_playwright() as playwright,
    ):
        try:
            while "URL" not in server.stdout.readline():
                assert server.poll() is None, server.stderr.read()
            browser = playwright.chromium.launch(
                executable_path=CHROMIUM, args=["--disable-background-networking"]
            )
            page = browser.new_page(
                base_url=f"http://127.0.0.1:{port}", viewport={"width": 1400, "height": 1000}
            )
            hosts = set()
            page.on("request", lambda request: hosts.add(urlparse(request.url).hostname))
            yield page, psutil.Process(server.pid), hosts
        finally:
            server.kill()


def test_every_page_shows_hostile_names_as_text_and_stays_on_loopback(hostile):
    with browsing(hostile) as (page, server, hosts):
        page.goto("/")
        for title, ending in PAGES.items():
            page.get_by_role("link", name=title, exact=True).click()
            expect(page.get_by_role("heading", name=title, exact=True)).to_be_visible()
            expect(page.get_by_text(ending).last).to_be_visible()
            expect(page.get_by_test_id("stException")).to_have_count(0)
            expect(page.locator("#injected, img[src*='x.png']")).to_have_count(0)
            if title not in ("Runs", "Reported in the papers"):
                expect(page.get_by_test_id("stText").first).to_contain_text("=1+1 **b** a_b 5% | <img src=x")
        assert hosts - {None} == {"127.0.0.1"}
        assert {connection.laddr.ip for connection in server.net_connections()} == {"127.0.0.1"}
        assert not any("libtorch" in library.path for library in server.memory_maps())


def test_filters_live_in_the_url_and_reach_the_download(hostile):
    with browsing(hostile) as (page, _, _):
        page.goto("/?attack=fgsm&rate=error+rate&metric=PSNR&cap_psnr=40")
        expect(page.get_by_text("error rate at PSNR ≥ 40 on 1 black-box victim")).to_be_visible()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
        assert [(row["attack"], row["rate"]) for row in rows] == [("fgsm", "0.0")]
        page.get_by_role("link", name="Transfer").click()
        page.wait_for_url(lambda url: "/transfer" in url and "attack=fgsm" in url)


def test_an_empty_workspace_says_what_to_do_and_fills_in_by_itself(run, tmp_path):
    with browsing(tmp_path / "new") as (page, _, _):
        page.goto("/")
        expect(page.get_by_text("harness run --attack")).to_be_visible()
        assert not (tmp_path / "new").exists()
        run(workspace="new", limit=3)
        expect(page.get_by_text("untargeted, 3 images")).to_be_visible()
        run(workspace="new")
        expect(page.get_by_text("untargeted, 12 images")).to_be_visible()
