"""The viewer's page in Chromium, served by the real command."""

import itertools
import re
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import arm
import numpy as np
import pytest
from browser import PATIENCE_MS, chromium, viewer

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
    page.set_default_timeout(PATIENCE_MS)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda asked: urlsplit(asked.url).netloc == urlsplit(link).netloc or faults.append(asked.url))
    # Chromium takes a moment to start intercepting, so a test's first route could miss a request without this one.
    page.route("**/never-asked", lambda route: route.abort())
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
            expect(page.locator(".legend").first).to_have_text(f"pan19.0{MARKUP}-38.0")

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


def takes(path, count, length=12):
    with dr.open(path, "a") as store:
        for number in range(count):
            add_take(store, length, take=number)
    return path


def infos(path):
    """Each take's other info, by its number."""
    with dr.open(path) as store:
        found = [store.episode_info(position) for position in range(store.num_episodes)]
    return {info.pop("take"): info for info in found}


def showing(page, take):
    """Wait until this take is on screen, and no edit is being saved."""
    page.locator("#episode[aria-busy=false] #info .pair", has_text=re.compile(f"^take{take}$")).wait_for()


class Stall:
    """Hold back the requests that match, as a slow server does."""

    def __init__(self, page, pattern):
        self._page = page
        self._held = []
        self._is_over = False
        page.route(re.compile(pattern), lambda route: route.continue_() if self._is_over else self._held.append(route))

    def wait(self):
        for _ in range(PATIENCE_MS // 10):
            if self._held:
                return
            self._page.wait_for_timeout(10)
        pytest.fail(f"no such request came, and the page says: {self._page.locator('#status').inner_text()}")

    def end(self):
        self._is_over = True
        for route in self._held:
            route.continue_()


def drop_once(page, pattern, *, after_the_server=False):
    def drop(route):
        if after_the_server:
            route.fetch()
        route.abort()

    page.route(re.compile(pattern), drop, times=1)


def agree(page, expect, words):
    expect(page.locator("#ask p")).to_contain_text(words)
    press(page, "Enter")


def test_on_a_slow_server_keys_act_only_on_the_take_on_screen(browser, expect, tmp_path):
    path = takes(tmp_path / "takes.zarr", 6)
    with viewer(path, "--edit") as link, opened(browser, link) as page:
        saving, loading = Stall(page, "/edits"), Stall(page, "/episodes/1/clip")
        press(page, "f", "f", "x")
        expect(page.locator("#saving")).to_have_text("Saving: Failure for episode 0 (id 0)…")
        saving.end()
        loading.wait()
        press(page, "f", "x")
        expect(page.locator("#status")).to_contain_text("did nothing")
        expect(page.locator("#title")).to_have_text("Episode 0")
        loading.end()
        showing(page, 1)

        loading = Stall(page, "/episodes/2/clip")
        page.keyboard.type("snfix grasp\n")
        loading.end()
        showing(page, 2)
        button = page.get_by_role("button", name="Delete X")
        button.click()
        showing(page, 3)
        page.mouse.down(click_count=2)  # the second half of a double click, after the next take has come
        page.mouse.up(click_count=2)
        press(page, "Enter", "j")
        showing(page, 4)
        assert not page.locator("header .error").count()
    assert infos(path) == {0: {"success": False}, 1: {"success": True, "note": "fix grasp"}, 3: {}, 4: {}, 5: {}}


@pytest.mark.slow
def test_dropped_requests_lose_nothing_and_stop_nothing(browser, expect, tmp_path):
    path = takes(tmp_path / "takes.zarr", 3, length=80)
    with viewer(path, "--edit") as link, opened(browser, link, viewport={"width": 400, "height": 700}) as page:
        drop_once(page, "/clip/64/")
        press(page, "+", "+", " ")
        expect(page.locator("#clock")).to_have_text("79 / 79")

        drop_once(page, "/edits")
        page.keyboard.type("ncable snagged\n")
        expect(page.locator("#failures q")).to_have_text("cable snagged")
        expect(page.locator("#failures")).to_be_in_viewport()
        press(page, "n")
        expect(page.locator("#ask input")).to_have_value("cable snagged")
        press(page, "Enter")
        expect(page.locator("#info")).to_contain_text("cable snagged")
        showing(page, 0)

        drop_once(page, "/edits", after_the_server=True)
        press(page, "x")
        page.get_by_role("button", name="Try again").click()
        showing(page, 1)
        page.context.set_offline(True)
        expect(page.locator("#problems")).to_contain_text("does not answer")
        page.context.set_offline(False)
        expect(page.locator("header .error")).to_have_count(0)
        press(page, "z")
        showing(page, 0)
    assert infos(path) == {0: {"note": "cable snagged"}, 1: {}, 2: {}}


@pytest.mark.slow
def test_a_second_tab_is_neither_overwritten_nor_undone_by_surprise(browser, expect, tmp_path):
    path = takes(tmp_path / "takes.zarr", 5)
    with viewer(path, "--edit") as link, opened(browser, link) as page, opened(browser, link) as other:
        page.keyboard.type("nmine")
        other.keyboard.type("ntheirs\n")
        expect(other.locator("#info")).to_contain_text("theirs")
        press(page, "Enter")
        expect(page.locator("#failures")).to_contain_text("has become 'theirs'")
        page.get_by_role("button", name="Edit", exact=True).click()
        expect(page.locator("#ask p")).to_contain_text("theirs")
        page.keyboard.press("End")
        page.keyboard.type(" too\n")
        expect(other.locator("#info")).to_contain_text("mine too")

        press(page, "j")
        showing(page, 1)
        showing(other, 0)
        news = Stall(page, "/undo")
        news.wait()  # so no earlier request is still under way
        for take in 1, 2:
            press(other, "x")
            showing(other, take)
        press(page, "z")  # which, as far as this tab knows, takes back its own note
        expect(page.locator("#failures")).to_contain_text("another edit")
        page.get_by_role("button", name="Discard").click()
        news.end()
        expect(page.locator("#no-episode")).to_contain_text("deleted or evicted")
        press(page, "f", "j")
        showing(page, 2)
        assert infos(path) == {2: {}, 3: {}, 4: {}}

        expect(page.locator("#undo")).to_contain_text("id 1")
        press(page, "z")
        agree(page, expect, "This tab did not make")
        showing(page, 1)
    assert infos(path) == {1: {}, 2: {}, 3: {}, 4: {}}


@pytest.mark.sweep
def test_a_review_under_a_search_skips_nothing_through_a_tunnel(browser, expect, tmp_path):
    path = takes(tmp_path / "takes.zarr", 130)
    with viewer(path, "--edit") as link, tunnel(link) as far, opened(browser, f"{far}#q=success%3D") as page:
        for key, take in ("s", 1), ("k", 0), ("f", 1), ("x", 2), ("s", 3), ("z", 2), ("j", 3):
            press(page, key)
            showing(page, take)
        assert {take: info for take, info in infos(path).items() if take < 4} == {0: {"success": False}, 2: {}, 3: {}}
        press(page, "e")
        agree(page, expect, "expert segment")
        expect(page.locator("#facts")).to_contain_text("expert")
        showing(page, 3)
        press(page, "s")
        showing(page, 4)

        expect(page.locator("#page")).to_contain_text("1 to 100")  # the table had followed the expert take to the end
        page.locator("#table-frame").evaluate("frame => frame.scrollTop = 900")
        press(page, "PageDown")
        expect(page.locator("#page")).to_contain_text("101 to")
        assert page.locator("#table-frame").evaluate("frame => frame.scrollTop") == 0
        press(page, "j", "j", "j")
        showing(page, 7)
        press(page, "d")
        page.get_by_role("button", name="Restore").click()
        showing(page, 1)
        assert not page.locator("header .error").count()


@pytest.mark.slow
def test_a_trim_says_what_it_drops_and_every_edit_is_undone_latest_first(browser, expect, tmp_path):
    with dr.open(tmp_path / "takes.zarr", "a") as store:
        store.add_episode(np.arange(13.0), np.arange(12), np.eye(12)[-1], terminated=True, info={"take": 0})
        store.tag(MARKUP[:30])
        before = store.fingerprint()
    with viewer(store.path, "--edit") as link, opened(browser, f"{link}#id=0&step=2") as page:
        press(page, "[")
        agree(page, expect, "Remove the first 2 steps? They hold no reward")
        expect(page.locator("#facts")).to_contain_text("10 steps")
        showing(page, 0)
        press(page, "End", "ArrowLeft")
        expect(page.locator("#clock")).to_have_text("8 / 9")
        checking = Stall(page, "/outcomes")
        press(page, "]", "Enter")  # too soon to have read it
        checking.wait()
        checking.end()
        agree(page, expect, "drops a reward of 1 in 1 step and the termination")
        expect(page.locator("#facts")).to_contain_text("9 steps · return 0 · truncated")
        assert dr.open(store.path).episode(0)["action"].tolist() == list(range(2, 11))

        showing(page, 0)
        press(page, "e")
        agree(page, expect, "expert segment")
        expect(page.locator("#facts")).to_contain_text("expert")
        showing(page, 0)
        press(page, "f")
        expect(page.locator("#info")).to_contain_text("false")
        with opened(browser, link) as other:
            press(other, "h")
            expect(other.locator("#list tr")).to_have_count(4)
            other.get_by_role("link", name=MARKUP[:30]).click()
            expect(other.locator("#facts")).to_contain_text("12 steps · return 1 · terminated")
            press(other, "x")
            expect(other.locator("#status")).to_contain_text("A tag never changes")

        for edit, facts in (
            ("change to success", "expert"),
            ("expert mark", "online"),
            ("trim", "10 steps"),
            ("trim", "12"),
        ):
            showing(page, 0)
            expect(page.locator("#undo")).to_contain_text(f"Undo the {edit} of id")
            press(page, "z")
            expect(page.locator("#status")).to_contain_text(f"Saved: Undo of the {edit}")
            expect(page.locator("#facts")).to_contain_text(facts)
        expect(page.locator("#undo")).to_be_disabled()
        assert dr.open(store.path).fingerprint() == before


@pytest.mark.slow
def test_a_long_episode_is_exact_at_the_playhead_and_the_address_keeps_the_place(browser, expect, tmp_path):
    steps = np.arange(50_000)
    with dr.open(tmp_path / "long.zarr", "a") as store:
        wide = np.float32(steps[:, None] + np.arange(40) / 64)
        store.add_episode(wide, 2**60 + steps, steps == 31_337, said=np.where(steps == 31_337, "now", "wait"))
        for number in range(399):
            store.add_episode(wide[:2], steps[:2], said=["", ""], info={"task": "lift\n", "success": number > 0})
        store.set_info([0], success=True)
        store.update_attrs({"names": {"observation": [f"left_arm_shoulder_joint_{n}" for n in range(40)]}})

    with viewer(store.path) as link, opened(browser, link) as page:
        expect(page.locator("#totals")).to_contain_text("99.8% success")
        page.locator(".lane button", has_text="now").dispatch_event("click")
        expect(page.locator("#texts")).to_have_text("saidnow")
        observation, action, reward = (page.locator(".legend").nth(number) for number in range(3))
        assert (action.inner_text().strip(), reward.inner_text().strip()) == (str(2**60 + 31_337), "1.0")
        assert page.locator("#plots path[stroke]").nth(2 * 33).evaluate("path => path.getBBox().height") == 1000
        press(page, *"iiiiiii")
        expect(page.locator("#range")).to_have_text(re.compile(r"^Steps 31,33[0-7] to 31,3(3[7-9]|4\d)$"))
        page.get_by_role("button", name="Later dimensions").click()
        expect(observation.locator("button").last).to_have_text(f"left_arm_shoulder_joint_39{wide[31_337, 39]!s}")

        for part in "#table", "#flag-counts":  # each is drawn anew when the flags come, which would lose a click
            expect(page.locator(part)).to_contain_text("duplicate")
        page.locator("#tasks button").click()
        expect(page.locator("#page")).to_have_text("1 to 100 of 399")
        page.get_by_role("button", name="success", exact=True).click()
        expect(page.locator("[aria-sort]")).to_have_text("success")
        assert "id=1" in page.locator("#table tbody a").first.get_attribute("href")
        page.locator("#table tbody tr").nth(1).click()
        expect(page.locator("#title")).to_have_text("Episode 2")
        expect(page).to_have_url(re.compile("id=2&step=1$"))
        page.go_back()
        for _ in range(2):
            expect(page.locator("#clock")).to_have_text("31,337 / 49,999")
            expect(page.locator("#search")).to_have_value('task="lift\\n"')
            expect(page.locator("[aria-sort]")).to_have_text("success")
            page.reload()


@pytest.mark.slow
def test_everything_shows_one_step_while_a_ring_evicts_the_episode(browser, expect, tmp_path):
    def observe(step):
        return {"cam": np.full((16, 16, 3), 50 + step % 200, np.uint8), "step": step}

    def record():
        step = 0
        while not is_over.is_set():
            ring.add(observe(step), 0, 0.0, observe(step + 1), said=str(step))
            step += 1
            if step % 5 == 0:
                ring.flush()
                time.sleep(0.05 * (step > 300))

    shown = """() => [document.querySelector("#clock").textContent.split(" ")[0].replace(",", ""),
        document.querySelector(".legend").textContent, document.querySelector("#texts bdi").textContent,
        document.querySelector("canvas").getContext("2d").getImageData(5, 5, 1, 1).data[0]]"""
    is_over = threading.Event()
    with dr.open(tmp_path / "ring.zarr", "a", capacity=300) as ring, viewer(ring.path) as link:
        recorder = threading.Thread(target=record)
        recorder.start()
        try:
            with opened(browser, link) as page:
                expect(page.locator("#facts")).to_contain_text("evicted")
                seen = set()
                deadline = time.monotonic() + PATIENCE_MS / 1000
                for pressed, key in enumerate(itertools.cycle(["Home", " ", "End", "Shift+ArrowLeft"])):
                    if pressed >= 12 and (len(seen) > 3 or time.monotonic() > deadline):
                        break
                    press(page, key)
                    for _ in range(5):
                        page.wait_for_timeout(50)
                        clock, plotted, said, brightness = page.evaluate(shown)
                        assert clock == plotted == said and brightness == 50 + int(clock) % 200
                        seen.add(clock)
                assert len(seen) > 3 and not page.locator("header .error").count()
        finally:
            is_over.set()
            recorder.join()


def test_an_episode_opens_though_a_ring_evicts_many_of_its_steps_before_each_answer(browser, expect, tmp_path):
    def record(count):
        for step in itertools.islice(steps, count):
            ring.add(step, 0, 0.0, step + 1)
        ring.flush()

    def evict_first(route):
        record(100)
        route.continue_()

    steps = itertools.count()
    with dr.open(tmp_path / "ring.zarr", "a", capacity=1000) as ring, browser.new_page() as page:
        record(1000)
        page.route(re.compile("/clip/"), evict_first)
        with viewer(ring.path) as link:
            page.goto(link)
            expect(page.locator("#facts")).to_contain_text("evicted")
            page.unroute_all(behavior="wait")


@pytest.mark.sweep
def test_a_full_ring_opens_on_its_newest_whole_episode(browser, tmp_path):
    with dr.open(tmp_path / "ring.zarr", "a", capacity=30) as ring:
        for number in range(5):
            add_take(ring, 12, take=number)
    with viewer(ring.path) as link, opened(browser, link) as page:
        showing(page, 4)


@pytest.mark.sweep
def test_the_page_fits_wide_and_narrow_windows_in_light_and_dark(browser, expect, tmp_path):
    arm.record(tmp_path / "arm.zarr", 4)
    with viewer(tmp_path / "arm.zarr", "--edit") as link:
        for width, scheme in ((1280, "light"), (360, "dark")):
            with opened(browser, f"{link}#id=3", viewport={"width": width, "height": 720}, color_scheme=scheme) as page:
                expect(page.locator("#flags")).to_have_text(re.compile("^idle start[^A-Z]* steps$"))
                expect(page.locator("#clock")).to_contain_text("0 /")
                page.locator(".legend").last.scroll_into_view_if_needed()
                expect(page.locator("canvas").first).to_be_in_viewport()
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
