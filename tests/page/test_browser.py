"""The page in Chromium. Any error in its script, and any request or dialog, fails a test."""

import re
import shutil

import pages
import pytest

from terrace.page import render

sync_api = pytest.importorskip("playwright.sync_api", reason="needs the browser extra")
expect = sync_api.expect
expect.set_options(timeout=30_000)

VIEWS = "passes", "memory", "copies", "pipelines", "kernels", "decisions"
LIT = '.row[aria-selected="true"]'
OPEN = ".shelf .pane:not(.folded)"
MATMUL = """!in = tensor<512x512xf16>
!out = tensor<512x512xf32>
func.func @main(%a: !in, %b: !in) -> !out {
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty() : !out
  %z = linalg.fill ins(%zero : f32) outs(%e : !out) -> !out
  %c = linalg.matmul ins(%a, %b : !in, !in) outs(%z : !out) -> !out
  return %c : !out
}
"""


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def visit(browser):
    tab, faults = browser.new_page(viewport={"width": 1400, "height": 800}), []
    tab.on("pageerror", faults.append)
    tab.on("console", faults.append)
    tab.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
    tab.on("request", lambda request: request.is_navigation_request() or faults.append(request))

    def go(page, address=""):
        tab.goto(page.as_uri() + address)
        expect(tab.locator("#source .row").first).to_be_visible()
        return tab

    yield go
    tab.close()
    assert faults == []


@pytest.fixture(scope="module")
def cpu(tmp_path_factory):
    return pages.written(tmp_path_factory.mktemp("cpu"), pages.LAYERS, "--arch", "avx2")


def source_row(tab, line):
    return tab.locator(f'#source .row[data-line="{line}"]')


def click(row):
    row.click(position={"x": 60, "y": 8})


def test_a_source_line_lights_what_it_became_and_back(visit, cpu):
    tab = visit(cpu)
    expect(tab.locator(OPEN)).to_have_count(2)
    expect(tab.locator(LIT)).to_have_count(0)
    click(source_row(tab, pages.FIRST_ABS))
    for pane in tab.locator(OPEN).all():
        expect(pane.locator(LIT, has_text="math.absf").first).to_be_in_viewport()
        expect(pane.locator(LIT, has_text="vector.contract")).to_have_count(0)
    click(source_row(tab, pages.INSERT))
    store = tab.locator(OPEN).last.locator(".row", has_text="memref.store")
    expect(store).to_have_attribute("aria-selected", "true")
    tab.keyboard.press("Escape")
    expect(tab.locator(LIT)).to_have_count(0)
    click(store)
    expect(tab.locator(f"#source {LIT}")).to_have_text([re.compile("tensor.insert")])
    assert tab.url.endswith(f"#passes:{pages.INSERT}")


def test_a_later_layer_lights_the_code_that_it_shares(visit, cpu):
    tab = visit(cpu, f"#kernels:{pages.SECOND_ABS}")
    expect(tab.locator(f"#kernels-view {LIT}", has_text="math.absf").first).to_be_visible()
    expect(tab.locator(f"#source {LIT}")).to_have_count(1)
    expect(tab.get_by_role("status")).to_contain_text(f"equal ops from line {pages.FIRST_ABS}")
    tab.get_by_role("button", name="Assembly").click()
    tab.locator("#kernels-view input").fill("vfmadd")
    expect(tab.locator("#kernels-view .cursor")).to_contain_text("vfmadd")


def test_the_keyboard_reaches_everything(visit, cpu):
    tab = visit(cpu)
    for key in "Tab", "Tab", "Tab", "End", "ArrowUp", "ArrowUp", "ArrowUp":
        tab.keyboard.press(key)
    expect(tab.get_by_role("status")).to_contain_text(f"Line {pages.UNUSED} has no op of its own")
    titles = tab.locator(f"{OPEN} h2")
    before = titles.all_inner_texts()
    tab.keyboard.press("[")
    expect(titles).not_to_have_text(before)
    tab.keyboard.press("]")
    expect(titles).to_have_text(before)
    for key in "Tab", "Tab", "Tab", "Enter":
        tab.keyboard.press(key)
    expect(titles).to_have_text(["after parse", *before])
    for key in "3", "Tab", "Tab", "Tab", "Tab", "Enter":
        tab.keyboard.press(key)
    expect(tab.locator("#copies-view")).to_be_visible()
    expect(source_row(tab, pages.INSERT)).to_have_attribute("aria-selected", "true")


def test_the_peak_crosses_just_the_buffers_that_are_alive_then(visit, cpu):
    tab, memory = visit(cpu, "#memory"), pages.data_of(cpu)["report"]["memory"]
    expect(tab.locator(".life")).to_have_count(len(memory["buffers"]))
    expect(tab.locator(".peak-label")).to_have_text(f"peak {memory['peak_bytes'] / 1024} KiB")
    peak = tab.locator(".peak-line").first.bounding_box()["x"]
    bars = [bar.bounding_box() for bar in tab.locator(".life .block").all()]
    crossed = [bar for bar in bars if bar["x"] < peak < bar["x"] + bar["width"]]
    assert len(crossed) == len(memory["alive"]) < len(bars)


def test_a_copy_shows_its_reason_and_its_fix(visit, cpu):
    tab, (copy,) = visit(cpu, "#copies"), pages.data_of(cpu)["report"]["copies"]
    for text in "16.0 KiB", copy["message"], copy["fix"], "%u = tensor.insert":
        expect(tab.locator(".card")).to_contain_text(text)


@pytest.mark.parametrize(
    ("arch", "load"), [("sm_80", "device_async_copy"), ("sm_90", "tma.async.load")]
)
def test_a_pipelined_loop_is_a_grid_of_stages_and_trips(visit, tmp_path, arch, load):
    page = pages.written(tmp_path, MATMUL, "--target", "cuda", "--arch", arch)
    stages = pages.data_of(page)["report"]["decisions"]["pipelining"][0]["stages"]
    tab = visit(page, "#pipelines")
    rows = tab.locator(".schedule tbody tr")
    expect(rows).to_have_count(stages)
    for stage, row in enumerate(rows.all()):
        assert row.locator("td").all_inner_texts()[: stage + 2] == [""] * stage + ["0", "1"]
    expect(tab.locator(".ops dd").first).to_contain_text(load)
    expect(tab.locator(".ops dd").last).to_contain_text("vector.contract")


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_markup_in_names_and_locations_stays_text(visit, tmp_path, target):
    page = pages.written(tmp_path, pages.WITH_MARKUP, "--target", target, name=pages.MARKUP_FILE)
    tab = visit(page)
    for view in VIEWS:
        tab.locator(f"#{view}-tab").click()
        expect(tab.locator(f"#{view}-view > *")).to_be_visible()
    expect(tab.locator("#file")).to_have_text(str(tmp_path / pages.MARKUP_FILE))
    expect(tab.locator("#subject")).to_contain_text(pages.MARKUP)
    expect(source_row(tab, 3)).to_contain_text(f'loc("{pages.MARKUP}":1:2)')
    expect(tab.locator("#copies-view")).to_contain_text(pages.MARKUP)
    assert pages.MARKUP_FILE in tab.title()
    expect(tab.locator("img, #bold")).to_have_count(0)
    expect(tab.locator("script")).to_have_count(2)


def test_a_long_listing_has_elements_only_for_what_is_in_view(visit, cpu, tmp_path):
    data = pages.data_of(cpu)
    data["source"]["text"] += "\n// filler" * 100_000 + "\nthe end"
    data["source"]["origins"] += [0] * 100_001
    (page := tmp_path / "long.html").write_text(render(data))
    tab = visit(page)
    tab.locator("#source .scroller").press("End")
    expect(tab.locator("#source .row").last).to_have_text("the end")
    assert tab.locator("#source .row").count() < 100


def test_it_follows_the_colour_scheme(visit, cpu):
    tab = visit(cpu)
    expect(tab.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    tab.emulate_media(color_scheme="dark")
    expect(tab.locator("body")).to_have_css("background-color", "rgb(22, 25, 29)")
