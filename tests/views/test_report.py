"""The report, driven as a person would drive it."""

import dataclasses
import os
import re

import polars as pl
import pytest
import queued_loop
import torch
import torch_models
from browser import CHROMIUM, chromium, opened
from helpers import FIXTURES, SHARED, answer, needs_shared, output, stepstats_process
from playwright.sync_api import expect

import stepstats
from stepstats.trace.making import make_trace
from stepstats.views.report import data

VIEWS = ["Overview", "Timeline", "Modules", "Ops", "Memory", "Graph", "Diff"]


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    assert CHROMIUM
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    for name, batch in (("base", 4), ("run", 8)):
        torch_models.train(
            "transformer", stepstats.Recorder(folder / name, skip=1).step, batch=batch
        )
    output("report", folder / "run", "--base", folder / "base", "-o", folder / "run.html")
    return folder / "run"


def go(page, view):
    page.get_by_role("link", name=view, exact=True).click()
    expect(page.locator("[aria-current]")).to_have_text(view)


def column(page, title):
    """The exact values in a column of the last table, with every row shown."""
    while (more := page.get_by_role("button", name="Show more")).count():
        more.click()
    table = page.locator("table").last
    place = table.locator("th").all_inner_texts().index(title) + 1
    return table.locator(f"td:nth-child({place})").evaluate_all("all => all.map(td => td.title)")


def picture(page):
    return page.locator("#lanes").evaluate("canvas => canvas.toDataURL()")


@pytest.mark.browser
@pytest.mark.torch
def test_the_timeline_zooms_pans_and_searches(browser, run):
    with opened(browser, run.with_suffix(".html"), "timeline") as page:
        whole = picture(page)
        page.locator("#lanes").hover(position={"x": 600, "y": 20})
        page.mouse.wheel(0, -600)
        expect(page.locator("#range")).to_contain_text("shown")
        zoomed = picture(page)
        page.keyboard.press("ArrowRight")
        page.wait_for_function("old => lanes.toDataURL() !== old", arg=zoomed)
        assert len({whole, zoomed, picture(page)}) == 3
        page.keyboard.press("0")
        expect(page.locator("#range")).to_have_text("Whole step")
        assert picture(page) == whole

        step = answer("memory", run)["allocators"][0]["step"]
        products = stepstats.load(run, step=step).ops.filter(op="aten::addmm")
        page.mouse.move(0, 0)
        page.keyboard.press("/")
        page.keyboard.type("aten::addmm")
        expect(page.locator("#matches")).to_have_text(f"{len(products)} found")
        page.keyboard.press("Enter")
        expect(page.locator(".details")).to_contain_text(products["module"][0])
        expect(page.locator(".details")).to_contain_text("on the critical path")


@pytest.mark.browser
@pytest.mark.torch
def test_a_click_in_the_memory_chart_shows_that_moments_holders(browser, run):
    (peak,) = answer("memory", run)["allocators"]
    buffers = stepstats.load(run, step=peak["step"])
    with opened(browser, run.with_suffix(".html"), "memory") as page:
        page.locator("#chart").click(position={"x": 1200, "y": 150})
        expect(page.get_by_role("button", name="Go to the peak")).to_be_visible()
        late = list(map(int, column(page, "Held")))
        # The right answer: what a plain loop over the events holds at some late moment.
        events = [
            (order, size) for order, size in buffers.allocations["alloc_order", "bytes"].rows()
        ]
        held = [size for order, size in events if order is None]
        events += [
            (order, -size) for order, size in buffers.allocations["free_order", "bytes"].rows()
        ]
        states = []
        for _, size in sorted(event for event in events if event[0] is not None):
            held.append(size) if size > 0 else held.remove(-size)
            states.append(sorted(held, reverse=True))
        assert late in states[len(states) // 2 :]

        page.locator("#peak").click()
        expect(page.get_by_text("held at the peak")).to_be_visible()
        shown = zip(
            column(page, "Held"), column(page, "Category"), column(page, "Line"), strict=True
        )
        assert list(shown) == [
            (str(h["bytes"]), h["category"], h["line"] or "") for h in peak["holders"]
        ]


@pytest.mark.browser
@pytest.mark.torch
def test_a_choice_in_one_view_holds_in_all(browser, run):
    with opened(browser, run.with_suffix(".html"), "modules") as page:
        page.locator('.flame button[title^="encoder.layers.1:"]').click()
        go(page, "Ops")
        assert {name[:16] for name in column(page, "Module")} == {"encoder.layers.1"}
        go(page, "Memory")
        assert all(name.startswith("encoder.layers.1") for name in column(page, "Holder"))
        go(page, "Timeline")
        expect(page.locator("#matches")).to_have_text(re.compile(r"^[1-9]"))
        go(page, "Graph")
        expect(page.locator(".node.chosen").first).to_contain_text("encoder.layers.1")
        go(page, "Diff")
        expect(page.locator("tr.chosen").first).to_contain_text("encoder.layers.1")
        page.keyboard.press("Escape")
        expect(page.locator("tr.chosen")).to_have_count(0)


@pytest.mark.browser
@pytest.mark.torch
def test_the_op_table_sorts_and_filters_each_step(browser, run):
    with opened(browser, run.with_suffix(".html"), "ops") as page:
        for index, step in enumerate((1, 2)):
            page.get_by_label("Step").select_option(str(index))
            page.get_by_placeholder("Filter").fill("aten::mm")
            page.get_by_role("button", name="FLOPs", exact=True).click()
            expect(page.locator("[aria-sort]")).to_have_text("FLOPs")
            (row,) = [
                r for r in answer("top", run, "--step", step)["rows"] if r["name"] == "aten::mm"
            ]
            assert sum(map(int, column(page, "Calls"))) == row["count"]
            assert sum(map(int, column(page, "Host"))) == row["self_ns"]
            cells = page.locator("td:nth-last-child(2)").evaluate_all(
                "all => all.map(td => +td.title)"
            )
            assert cells == sorted(cells, reverse=True)


@pytest.mark.browser
@pytest.mark.torch
def test_the_theme_follows_the_system_and_can_be_switched(browser, run):
    with opened(browser, run.with_suffix(".html"), color_scheme="dark") as page:
        expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 26)")
        page.get_by_role("button", name="Light theme").press("Enter")
        expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")


@pytest.mark.browser
def test_names_from_a_trace_stay_text(browser, tmp_path):
    evil = "<script>alert(1)<\x2fscript><img src=x onerror=alert(2)>\x1b[31m__proto__[bold]"
    ops = pl.DataFrame(
        {"start_ns": [0, 100], "duration_ns": [90, 90], "node": [evil, "constructor"]}
    )
    ops = ops.with_columns(
        pl.lit(evil).alias(name) for name in ("op", "module", "line", "lane", "phase")
    )
    buffers = pl.DataFrame(
        [
            {
                "allocator": evil,
                "device": "CPU:0",
                "bytes": 8,
                "alloc_ns": 1,
                "label": evil,
                "category": "constructor",
            }
        ]
    )
    edges = pl.DataFrame({"producer": [0], "consumer": [1]})
    trace = make_trace(
        evil, [evil], ops=ops.with_columns(device=pl.lit("CPU:0")), allocations=buffers, edges=edges
    )
    stepstats.report(trace, tmp_path / "evil.html", base=trace, title=evil)
    with opened(browser, tmp_path / "evil.html") as page:
        for view in VIEWS:
            go(page, view)
            assert page.locator("img").count() == 0
            if view != "Timeline":
                expect(page.locator("main")).to_contain_text("<script>alert(1)")

    stepstats.convert(trace, tmp_path / "evil.pb", to="pb")
    for command in ("summary", "top", "memory", "path"):
        result = stepstats_process(command, tmp_path / "evil.pb")
        assert "\x1b" not in result.stdout + result.stderr
        assert "[bold]" in result.stdout


@pytest.mark.browser
@pytest.mark.torch
def test_a_failure_and_thinning_are_shown(browser, tmp_path, monkeypatch):
    with pytest.raises(RuntimeError):
        stepstats.Recorder(tmp_path / "run").run(lambda: torch.ones(4).exp().repeat(2**48))
    monkeypatch.setattr(data, "MAX_DRAWN_OPS", 3)
    output("report", tmp_path / "run", "-o", tmp_path / "run.html")
    with opened(browser, tmp_path / "run.html") as page:
        expect(page.locator("pre")).to_contain_text("Current usage from device")
        expect(page.locator("#thinned")).to_contain_text("only the 3 longest ops")
        go(page, "Modules")
        expect(page.locator(".missing")).to_contain_text("stepstats record")


@pytest.mark.browser
def test_without_kernels_the_report_does_not_say_that_nothing_stands_out(browser, tmp_path):
    whole = queued_loop.loop(40, 10)
    copies = whole.ops.with_columns(pl.col("kind").replace("kernel", "copy"))
    stepstats.report(whole, tmp_path / "whole.html")
    stepstats.report(dataclasses.replace(whole, ops=copies), tmp_path / "blind.html")
    with opened(browser, tmp_path / "whole.html") as page:
        expect(page.locator(".figures")).to_contain_text(re.compile(r"80\.0\sms.*GPU:0 busy100%"))
        expect(page.get_by_text("Nothing stands out")).to_have_count(1)
    with opened(browser, tmp_path / "blind.html") as page:
        expect(page.get_by_text("the times are the host's")).to_have_count(1)
        expect(page.get_by_text("Nothing stands out")).to_have_count(0)


@pytest.mark.torch
def test_a_report_is_not_overwritten(run):
    result = stepstats_process("report", run, "-o", run.with_suffix(".html"))
    assert (result.returncode, "--force" in result.stderr) == (2, True)


def visit_every_view(browser, path, tmp_path):
    stepstats.report(stepstats.load(path), tmp_path / "any.html", overwrite=True)
    with opened(browser, tmp_path / "any.html") as page:
        for view in VIEWS:
            go(page, view)
            assert not re.search(r"NaN|undefined|Infinity", page.locator("main").inner_text()), (
                path,
                view,
            )


@pytest.mark.browser
@pytest.mark.exhaustive
def test_every_format_gets_a_report(browser, tmp_path):
    files = sorted((FIXTURES / "traces").iterdir())
    traces = [path for path in files if path.suffix != ".onnx"]
    assert len(traces) >= 7
    for path in traces:
        visit_every_view(browser, path, tmp_path)


@pytest.mark.browser
@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "kineto/tracelens-h100-qwen.pt.trace.json.gz",
        "runmetadata/tf221-cluster-2workers.pb",
        "xspace/tpu-inference.xplane.pb",
    ],
)
@pytest.mark.exhaustive
def test_real_traces_get_a_report(browser, tmp_path, name):
    visit_every_view(browser, SHARED / name, tmp_path)
