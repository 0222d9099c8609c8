"""The report's size, time to first drawing and time to redraw a zoom, in headless Chromium."""

import statistics
import sys
import tempfile
from pathlib import Path

import _inputs

import stepstats

sys.path.append(str(_inputs.ROOT / "tests"))
from browser import chromium, opened

# From the wheel's event until its drawing is done: reading a pixel back waits for that.
ZOOM = """async (deltaY) => {
  const canvas = document.getElementById("lanes");
  const box = canvas.getBoundingClientRect();
  const start = performance.now();
  const at = { clientX: box.left + 600, clientY: box.top + 9 };
  canvas.dispatchEvent(new WheelEvent("wheel", { deltaY, ...at }));
  await new Promise((done) => setTimeout(done));
  await createImageBitmap(canvas, 0, 0, 1, 1);
  return performance.now() - start;
}"""
DRAWN = """() => new Promise((done) =>
  requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"""

with tempfile.TemporaryDirectory() as folder, chromium() as browser:
    for ops in (100_000, 1_000_000):
        path = Path(folder, f"{ops}.html")
        stepstats.report(stepstats.load(_inputs.run_metadata(ops)), path)
        with opened(browser, path, "timeline") as page:
            page.wait_for_selector("#lanes")
            drawn_ms = page.evaluate(DRAWN)
            zooms_ms = [page.evaluate(ZOOM, delta) for delta in [-60] * 10]
            assert "shown" in page.inner_text("#range")
            thinned = page.locator("#thinned").all_inner_texts()
        print(
            f"{ops:,} ops: {path.stat().st_size / 1e6:.1f} MB, drawn in {drawn_ms:.0f} ms, "
            f"zoom {statistics.median(zooms_ms):.0f} ms (at worst {max(zooms_ms):.0f}); {thinned}"
        )
