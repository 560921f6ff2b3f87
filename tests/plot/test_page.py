"""The interactive view, in headless Chromium."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from problems import Quadratic

import lossland as ll

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-background-networking", "--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
TITLE = '</script><img src=x onerror="document.title=1"> $a_b$ /*INSERT*/'
PLOTS = "[...document.querySelectorAll('.plot')]"


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_works_offline_and_keeps_titles_as_text(cli):
    q = Quadratic()
    result = q.surface(lambda p, b: {"loss": q.loss(p, b), "accuracy": b[1][:, 0] > 0}, rtol=0)
    ll.save(result, "a.nc")
    result["loss"][0, 0] = np.inf
    ll.save(result, "b.nc")
    cli("plot a.nc b.nc --scale linear --out view.html --titles", TITLE, "second")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        page, requests, errors = browser.new_page(offline=True, viewport={"width": 1100, "height": 600}), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(Path("view.html").resolve().as_uri())
        page.wait_for_selector("body[data-ready]", timeout=120_000)
        assert page.locator("h2").all_text_contents() == [TITLE, "second"] and page.title() == "lossland"
        assert page.locator(".note").all_text_contents() == ["", "NaN or infinite (1)"]
        np.testing.assert_allclose(page.evaluate(f"{PLOTS}[0].data[0].z"), q.exact(), rtol=1e-5)

        page.evaluate(f"void {PLOTS}[0].on('plotly_hover', e => window.at = [e.points[0].x, e.points[0].y])")
        box = page.locator(".plot").first.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for down in range(0, 140, 10):
            page.mouse.move(x, y + down)
            page.wait_for_timeout(300)
            if page.locator(".hovertext").count():
                break
        hover = page.locator(".hovertext").first.text_content()
        at_x, at_y = page.evaluate("at")
        shown = ("accuracy:", "loss standard error:")
        assert all(part in hover for part in shown)
        assert float(re.search(r"loss: ([\d.]+)", hover)[1]) == pytest.approx(q.exact([at_x], [at_y]).item(), 1e-5)

        eyes = f"{PLOTS}.map(plot => plot.layout.scene.camera.eye.x)"
        before = page.evaluate(eyes)
        page.mouse.down()
        for step in range(1, 5):
            page.mouse.move(x + 30 * step, y)
            page.wait_for_timeout(200)
        page.mouse.up()
        page.wait_for_function(f"{eyes}.every(x => x != {before[0]})")
        assert len(set(page.evaluate(eyes))) == 1

        page.check("#log")
        np.testing.assert_allclose(page.evaluate(f"{PLOTS}[0].data[0].z"), np.log10(q.exact()), rtol=1e-5)
        page.screenshot(path="view.png")
        browser.close()
    assert not errors and all(url.startswith(("file:", "data:", "blob:")) for url in requests)
