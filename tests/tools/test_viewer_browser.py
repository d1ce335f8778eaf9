"""The viewer's page in Chromium, served by the real command."""

import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import arm
import numpy as np
import pytest
from browser import chromium, viewer

import diskreplay as dr
from diskreplay.tools.viewer.redirect import private_redirect

MARKUP = '<img src=x onerror="document.title=1"></script>'
SHOWN = """() => [...document.querySelectorAll("#cameras canvas")]
    .map((canvas) => canvas.getContext("2d").getImageData(5, 5, 1, 1).data[0])"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@contextmanager
def opened(browser, link, **options):
    """A page that must raise no error and ask no other address."""
    page = browser.new_page(**options)
    page.set_default_timeout(120_000)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda asked: urlsplit(asked.url).netloc == urlsplit(link).netloc or faults.append(asked.url))
    page.goto(link)
    page.locator("#episode").wait_for()
    yield page
    page.close()
    assert not faults


@contextmanager
def tunnel(link):
    """Forward another local port to the viewer, byte for byte as `ssh -L` does, and give the link through it."""
    address = urlsplit(link)

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((address.hostname, address.port)) as far:
                threading.Thread(target=copy, args=[self.request, far], daemon=True).start()
                copy(far, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield link.replace(address.netloc, f"localhost:{server.server_address[1]}")
        finally:
            server.shutdown()


def add_take(store, length, **info):
    """One camera's brightness counts the steps up, and the other's down."""
    steps = np.arange(length, dtype=np.uint8)
    frames = steps[:, None, None, None] * np.ones((16, 16, 3), np.uint8)
    observation = {"up": frames, MARKUP: 255 - frames, "joints": steps[:, None] * [1.0, -2.0]}
    store.add_episode(observation, np.zeros(length), truncated=True, info=info)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


@pytest.mark.sweep
def test_watching_by_keyboard_while_the_store_is_recorded(browser, expect, tmp_path):
    with dr.open(tmp_path / "takes.zarr", "a") as store:
        store.update_attrs({"fps": 100, "names": {"observation/joints": ["pan", MARKUP]}})
        for length, task in ((40, "lift"), (60, MARKUP), (50, "lift")):
            add_take(store, length, task=task, success=length > 40, **{f"{MARKUP}!": 1})
        store.flush()

        with viewer(store.path) as link, opened(browser, link) as page:
            expect(page.locator("#totals")).to_contain_text("67% success (2 of 3)")
            press(page, "Shift+ArrowRight", "Shift+ArrowRight", "ArrowLeft")
            expect(page.locator("#clock")).to_contain_text("19 / 39")
            assert sorted(page.evaluate(SHOWN)) == [19, 255 - 19]
            expect(page.locator(".legend").first).to_have_text(f"pan19{MARKUP}-38")

            press(page, "+", "j")  # the next one plays by itself
            expect(page.locator("#clock")).to_contain_text("59 / 59")
            assert sorted(page.evaluate(SHOWN)) == [59, 255 - 59]
            expect(page.locator("#speed")).to_have_value("2")
            expect(page.locator("#info")).to_contain_text(MARKUP)
            own_link = page.url

            page.locator("#tasks button", has_text="onerror").click()
            expect(page.locator("#table tbody tr")).to_have_count(1)
            assert page.locator("main img").count() == 0 and page.title() == "takes.zarr · diskreplay"
            press(page, "/")
            page.keyboard.type("lift length>45\n")
            expect(page.locator("#title")).to_have_text("Episode 2")

            add_take(store, 70, task="lift")
            store.flush()
            expect(page.locator("#table tbody tr")).to_have_count(2)
            page.get_by_role("button", name="length", exact=True).click()
            expect(page.locator("[aria-sort=ascending]")).to_have_text("length")
            press(page, "Enter")
            expect(page.locator("#table tbody tr").first).to_contain_text("70")

            press(page, "x")
            expect(page.locator("#status")).to_contain_text("--edit")
            page.goto("about:blank")
            page.goto(own_link)
            expect(page.locator("#title")).to_have_text("Episode 1")


@pytest.mark.parametrize("rounds", [2, pytest.param(20, marks=pytest.mark.sweep)])  # 20 goes on to a second page
@pytest.mark.sweep
def test_reviewing_takes_one_key_each_through_a_tunnel(browser, expect, tmp_path, rounds):
    keys = "sfssx" * rounds + "fsfs"
    last_deleted = keys.rindex("x")
    kept = len(keys) - rounds
    with dr.open(tmp_path / "takes.zarr", "a") as store:
        for number in range(len(keys)):
            add_take(store, 12, take=number)

    with viewer(store.path, "--edit") as link, tunnel(link) as far_link, opened(browser, far_link) as page:
        page.keyboard.type(keys)  # faster than they can be saved
        expect(page.locator("#totals")).to_contain_text(f"({keys.count('s')} of {kept})")
        with dr.open(store.path) as store:
            infos = [store.episode_info(position) for position in range(store.num_episodes)]
        assert infos == [{"take": take, "success": key == "s"} for take, key in enumerate(keys) if key != "x"]

        press(page, "z")
        expect(page.locator("#info")).to_have_text(f"take{last_deleted}")
        press(page, "n")
        page.locator("#ask input").press_sequentially("six fixes\n")  # none of whose letters may act as a key
        expect(page.locator("#info")).to_contain_text("six fixes")
        for moves, key, length in ((["ArrowRight"] * 2, "[", 10), (["End", "ArrowLeft"], "]", 9)):
            press(page, *moves, key)
            page.locator("#ask").wait_for()
            press(page, "Enter")
            expect(page.locator("#facts")).to_contain_text(f"{length} steps")
        press(page, "e")
        page.locator("#ask").wait_for()
        press(page, "Enter")
        expect(page.locator("#facts")).to_contain_text("expert")
        press(page, "d")
        page.get_by_role("button", name="Restore").last.click()
        expect(page.locator("#info")).to_have_text("take4")

    with dr.open(store.path) as store:
        assert store.num_episodes == kept + 2
        assert store.expert.episode_info(0) == {"take": last_deleted, "note": "six fixes"}
        assert store.expert.episode(0)["observation"]["joints"][:9, 0].tolist() == list(range(2, 11))


@pytest.mark.sweep
def test_the_page_fits_wide_and_narrow_windows_in_light_and_dark(browser, expect, tmp_path):
    arm.record(tmp_path / "arm.zarr", 4)
    with viewer(tmp_path / "arm.zarr", "--edit") as link:
        for width, scheme in ((1280, "light"), (360, "dark")):
            with opened(browser, f"{link}#id=3", viewport={"width": width, "height": 720}, color_scheme=scheme) as page:
                expect(page.locator("#flags")).to_have_text(re.compile("^idle start[^A-Z]* steps$"))
                expect(page.locator("#clock")).to_contain_text("0 /")
                page.screenshot(path=tmp_path / f"{scheme}.png")
                assert page.evaluate("document.documentElement.scrollWidth") == width
                background = page.evaluate("getComputedStyle(document.body).backgroundColor")
                assert (int(re.findall(r"\d+", background)[0]) > 127) == (scheme == "light")


def test_the_private_page_leads_to_the_viewer(browser, expect, store):
    store.add_episode(np.zeros(3), np.zeros(2), info={"task": "fold the towel"})
    store.flush()
    with viewer(store.path) as link, private_redirect(link) as address, browser.new_page() as page:
        page.goto(address, wait_until="commit")
        expect(page.locator("body")).to_contain_text("fold the towel")
        assert page.url.startswith(link)
