"""Take the README's picture of the page again. It needs Playwright, Pillow and Chromium."""

import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from terrace.cli.main import main

MATMUL_LINE = 6

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    page = Path(folder, "matmul.html")
    assert main(["explain", "examples/matmul.mlir", "--arch", "avx2", "--html", str(page)]) == 0
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--disable-lcd-text"]
    )
    tab = browser.new_page(viewport={"width": 1440, "height": 506})
    tab.goto(f"{page.as_uri()}#passes:{MATMUL_LINE}")
    tab.locator(".road [aria-pressed=true]").first.click()
    tab.locator(".road button").filter(has_text="lay-out").click()
    tab.mouse.move(0, 0)
    picture = Image.open(io.BytesIO(tab.screenshot())).convert("RGB")
    picture.quantize(256, Image.Quantize.FASTOCTREE).save("docs/page.png", optimize=True)
