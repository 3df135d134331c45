"""The page's controls, in headless Chromium."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from gpu_pe import DistanceMatrix, embed, fit_dbrda, render_report
from tests.spaces import assert_close, make_cityblock, make_points

IDS = "<img src=x onerror=alert(1)>", "</script><!--", "%{x} &amp; $a$", "001", *"abcdefgh"
SITES = ["<b>north</b>", "<a href='x'>&lt;</a>", "%{y}"] * 4
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--enable-unsafe-swiftshader",  # WebGL without a GPU
]


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a page offline. Afterwards, checks that it logged no error and requested no file."""
    page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
    page.set_default_timeout(20_000)
    path, errors, urls = tmp_path / "report.html", [], []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: urls.append(request.url))

    def open_html(html):
        path.write_text(html, "utf-8")
        page.goto(path.as_uri())
        wait_until_drawn(page)
        return page

    yield open_html
    page.close()
    assert not errors
    assert [url for url in urls if not url.startswith(("data:", "blob:"))] == [path.as_uri()]


@pytest.fixture(scope="module")
def embedding():
    return embed(DistanceMatrix(make_cityblock(12) ** 2, IDS))


def wait_until_drawn(page):
    page.wait_for_selector("#plot[aria-busy=false]")


def select_option(page, control, **option):
    page.get_by_label(control).select_option(**option)
    wait_until_drawn(page)


def search_id(page, text):
    page.get_by_label("Find an ID").fill(text)
    wait_until_drawn(page)


def move_to_point(page, point):
    """Move the mouse to coordinates of the first panel, and return its position in pixels."""
    position = page.evaluate(
        """([x, y]) => {
            const { xaxis, yaxis } = plot._fullLayout, box = plot.getBoundingClientRect();
            return [box.x + xaxis._offset + xaxis.l2p(x), box.y + yaxis._offset + yaxis.l2p(y)];
        }""",
        point.tolist(),
    )
    page.mouse.move(*position)
    return position


def get_trace(page, index, keys="xy"):
    script = "([index, keys]) => [...keys].map((key) => [...plot.data.at(index)[key]])"
    return np.array(page.evaluate(script, [index, keys])).T


def get_texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_ids_and_labels_are_escaped_in_the_legend_hover_and_search(open_report, embedding):
    metadata = {"<i>site</i>": SITES, "depth": np.arange(12) / 4}
    page = open_report(render_report(embedding, metadata=metadata, color_name="<i>site</i>"))
    assert sorted(get_texts(page, ".legendtext")) == sorted(SITES[:3])
    assert get_texts(page, ".legendtitletext") == ["<i>site</i>"]
    for row, name in enumerate(IDS[:4]):
        position = move_to_point(page, embedding.coordinates[row, :2])
        page.locator("#tooltip caption").get_by_text(name, exact=True).wait_for()
        expected = ["<i>site</i>", SITES[row], "depth", str(row / 4)]
        assert get_texts(page, "#tooltip td")[:4] == expected
        page.mouse.click(*position)
        page.locator("#details caption").get_by_text(name, exact=True).wait_for()
        search_id(page, name)
        assert get_texts(page, ".annotation-text") == [name, name]
        assert_close(get_trace(page, -1), embedding.coordinates[[row]][:, [0, 2]], 1e-6)
    search_id(page, "absent")
    assert (page.inner_text("#matches"), get_texts(page, ".annotation-text")) == ("0 matches", [])


def test_axes_and_colours_are_selectable(open_report, embedding):
    page = open_report(render_report(embedding, metadata={"site": SITES, "x": np.arange(12) / 4}))
    titles = get_texts(page, ".xtitle, .ytitle, .y2title")
    assert sorted(title[:6] for title in titles) == ["Axis 1", "Axis 2", "Axis 3"]
    negative = int(np.flatnonzero(embedding.signs < 0)[-1])
    select_option(page, "Second axis", index=negative)
    assert get_texts(page, ".ytitle")[0].startswith(f"Axis {negative + 1}, negative (-")
    assert "rgb(209, 68, 44)" in page.get_attribute(".ytitle", "style")
    assert_close(get_trace(page, 0), embedding.coordinates[:, [0, negative]], 1e-6)

    select_option(page, "Colour by", label="x")
    assert page.evaluate("plot.data[0].marker.color") == (np.arange(12) / 4).tolist()
    select_option(page, "Colour by", label="site")
    page.locator(".legendtoggle").first.click()
    page.wait_for_function("document.querySelectorAll('.scatterlayer .point').length === 16")

    select_option(page, "Colour by", label="None")
    select_option(page, "View", label="3D")
    assert_close(get_trace(page, 0, "xyz"), embedding.coordinates[:, [0, negative, 2]], 1e-6)


def test_new_objects_are_overlaid_on_the_reference(open_report):
    d = make_cityblock(12)
    e = embed(d[:9, :9], 2)
    projected = e.project(d[9:, :9])
    page = open_report(render_report(e, projected=projected))
    assert get_texts(page, ".legendtext") == ["Reference", "New objects"]
    move_to_point(page, projected.coordinates[1])
    assert page.inner_text("#tooltip caption") == "1 (new)"


def test_biplot_arrows_update_with_the_selected_axes(open_report):
    table = dict(zip("abc", make_points(12, 3).T ** 3, strict=True))
    result = fit_dbrda(make_cityblock(12), "a + b + c", table, permutations=0)
    page = open_report(render_report(result))
    assert get_texts(page, ".annotation-text") == [*"abc", *"abc"]
    select_option(page, "Third axis", index=2)
    radius = np.linalg.norm(result.coordinates[:, :2], axis=1).max()
    assert_close(get_trace(page, -1)[1], radius * result.biplot.loc["c"].to_numpy()[:2], 1e-6)


def test_many_points_use_webgl_and_keep_their_ids(open_report):
    e = embed(make_points(3000), 2, metric="euclidean", landmarks=8)
    e = replace(e, ids=tuple(f"s{row}" for row in range(3000)))
    page = open_report(render_report(e, color=np.arange(3000) % 3))
    assert page.evaluate("plot.data[0].type") == "scattergl"
    row = int(e.coordinates[:, 0].argmax())
    move_to_point(page, e.coordinates[row])
    assert page.inner_text("#tooltip caption") == f"s{row}"


@pytest.mark.parametrize("d", [np.zeros((3, 3)), [[0, 1, 2], [1, 0, 1], [2, 1, 0]]])
def test_fewer_than_two_axes(open_report, d):
    page = open_report(render_report(embed(d)))
    assert page.locator(".scatterlayer .point").count() == 3
    assert not page.get_by_label("Second axis").is_visible()
