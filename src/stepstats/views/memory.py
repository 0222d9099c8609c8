"""`memory` in a terminal."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from stepstats.analysis.measures.holders import Group, Holder
from stepstats.analysis.measures.resident import Resident
from stepstats.analysis.memory import Allocator, Memory
from stepstats.analysis.summary import Peak
from stepstats.dialects.allocators import is_named_after
from stepstats.dialects.ops import short_name
from stepstats.trace import units
from stepstats.trace.labels import UNEXPLAINED
from stepstats.views.failure import describe, report
from stepstats.views.text import Screen, bar, chart_row, without_folder

CHART_ROWS = 5
GROUP_ROWS = 5
HOLDER_ROWS = 8


def show(screen: Screen, answer: Memory) -> None:
    several_ranks = len({allocator["rank"] for allocator in answer["allocators"]}) > 1
    for failure in answer["out_of_memory"]:
        screen.blank()
        screen.lines += map(Text, report(failure))
    if not answer["allocators"] and not answer["out_of_memory"]:
        screen.say("No memory was recorded.")
    for allocator in answer["allocators"]:
        show_peak(screen, allocator, several_ranks)
        _counters(screen, allocator)
        if allocator["counter_doubt"] != "census":  # That is of one moment.
            _chart(screen, allocator)
        peak_bytes = allocator["peak_bytes"]
        _groups(screen, "Category", allocator["by_category"], peak_bytes, limit=8)
        _groups(screen, "Module", allocator["by_module"], peak_bytes)
        _groups(screen, "Line", allocator["by_line"], peak_bytes)
        show_holders(screen, allocator["holders"][:HOLDER_ROWS])
        if rest := allocator["holders"][HOLDER_ROWS:]:
            rest_bytes = sum(holder["bytes"] for holder in rest)
            screen.say(
                f"{len(rest):,} more hold {units.size(rest_bytes)}; --json lists all.", "dim"
            )
    if answer["allocators"] or not answer["resident"]["reason"]:
        screen.blank()
        show_resident(screen, answer["resident"], several_ranks)
        if reason := answer["resident"]["reason"]:
            screen.say(f"{reason[0].upper()}{reason[1:]}.", "dim")


def show_resident(screen: Screen, resident: Resident, with_rank: bool) -> None:
    if (peak_bytes := resident["peak_bytes"]) is None:
        return
    whose = f"Rank {resident['rank']}'s process" if with_rank else "The process"
    text = f"{whose} held about {units.size(peak_bytes)} of RAM"
    if outside_bytes := resident["outside_bytes"]:
        text += f", {units.size(outside_bytes)} of it outside the allocator"
    screen.say(f"{text}.")


def show_peak(screen: Screen, peak: Allocator | Peak, with_rank: bool) -> None:
    where = f"{peak['name']} ({peak['device']})"
    if is_named_after(peak["name"], peak["device"]):
        where = peak["device"]
    when = f"step {peak['step']}" + (f" of rank {peak['rank']}" if with_rank else "")
    has_records = "holders" not in peak["inferred"]
    is_counted = not has_records and "peak_bytes" not in peak["inferred"]
    note = "" if has_records or is_counted else " (inferred)"
    screen.heading(f"Memory peak {units.size(peak['peak_bytes'])}{note} on {where}, in {when}")
    if peak["counter_doubt"] == "census":
        screen.say("This is what was alive when the step failed. It may have held more earlier.")
        return
    if peak["baseline_bytes"] is None:
        left_out = "" if is_counted else ", and not counted"
        before = f"What was held before the trace began is not known{left_out}."
    else:
        estimate = "About " if "baseline_bytes" in peak["inferred"] else ""
        before = f"{estimate}{units.size(peak['baseline_bytes'])} was held before the step."
    reached = f" Reached in {describe(peak['peak_op'])}." if peak["peak_op"] else ""
    screen.say(before + reached)
    unexplained = sum(g["bytes"] for g in peak["by_category"] if g["name"] == UNEXPLAINED)
    if is_counted or unexplained or peak["counter_doubt"]:
        screen.say(_about_the_counter(is_counted, unexplained, peak["counter_doubt"]), "dim")


def _about_the_counter(is_counted: bool, unexplained_bytes: int, doubt: str | None) -> str:
    if doubt == "hidden":
        return (
            "The runtime's counter was higher in loading or in a larger call, which hides this "
            "step's scratch space. The holders are inferred."
        )
    if not is_counted:
        return (
            "The runtime's counter shows at least this much, and may miss some of the step. "
            "The holders are inferred."
        )
    text = "The peak is by the runtime's counter"
    text += ", which includes calls that ran at the same time" if doubt == "shared" else ""
    text += ". The holders are inferred"
    if unexplained_bytes > 0:
        example = "those calls" if doubt == "shared" else "scratch space"
        text += f", and miss {units.size(unexplained_bytes)}, such as {example} and rounding"
    elif unexplained_bytes < 0:
        text += f", and count {units.size(-unexplained_bytes)} too much, as when ops work in place"
    return text + "."


def _groups(
    screen: Screen, title: str, groups: Sequence[Group], whole_bytes: int, limit: int = GROUP_ROWS
) -> None:
    if not any(group["name"] for group in groups):
        return
    rows = [(group["name"] or f"(no {title.lower()})", group["bytes"]) for group in groups]
    if len(rows) > limit + 1:
        rows[limit:] = [(f"({len(rows) - limit:,} more)", sum(size for _, size in rows[limit:]))]
    screen.table(
        [f"<{title}", "Held", "Share", ""],
        [
            [name, units.size(size), units.share(size, whole_bytes), bar(size / (whole_bytes or 1))]
            for name, size in rows
        ],
    )


def show_holders(screen: Screen, holders: Sequence[Holder]) -> None:
    rows = []
    for holder in holders:
        shape = "×".join(map(str, holder["shape"])) if holder["shape"] else None
        line = without_folder(holder["line"])
        rows.append(
            [holder_name(holder), units.size(holder["bytes"]), holder["category"], shape, line]
        )
    screen.table(["<Largest holders", "Held", "<Category", "<Shape", "<Line"], rows)


def holder_name(holder: Holder) -> str:
    """A buffer's own name, or else what made it."""
    module, op = holder["module"], holder["op"]
    maker = f"{module}: {short_name(op)}" if module and op else holder["node"] or module or op
    return holder["label"] or maker or "(unnamed)"


def _counters(screen: Screen, allocator: Allocator) -> None:
    if allocator["counter_peak_bytes"] is not None:
        counter = allocator["counter"] or "the runtime"
        screen.say(f"Peak as counted by {counter}: {units.size(allocator['counter_peak_bytes'])}.")
    if allocator["reserved_bytes"]:
        screen.say(" ".join(_about_the_reserve(allocator, allocator["reserved_bytes"])))


def _about_the_reserve(allocator: Allocator, reserved_bytes: int) -> Iterator[str]:
    largest, private = allocator["largest_free_bytes"], allocator["private_bytes"]
    form = " in expandable segments" if allocator["expandable"] else ""
    block = (
        "" if largest is None or private else f"; its largest free block is {units.size(largest)}"
    )
    yield f"The allocator reserved {units.size(reserved_bytes)}{form}{block}."
    if private:
        yield (
            f"Private pools, such as those of CUDA graphs, keep {units.size(private)}, and the "
            f"largest free block outside them is {units.size(largest or 0)}."
        )
    if (replayed := allocator["replayed_reserved_bytes"]) is not None:
        yield f"A model of it reserves {units.size(replayed)} for the same requests."


def _chart(screen: Screen, allocator: Allocator) -> None:
    points = allocator["chart_bytes"]
    if not (peak_bytes := max(points, default=0)):
        return
    if peak_bytes > allocator["peak_bytes"]:
        screen.say("The chart shows the inferred buffers, which go above the real peak.", "dim")
    elif allocator["unexplained_bytes"]:
        screen.say("The chart shows only the inferred buffers.", "dim")
    labels = {CHART_ROWS - 1: units.size(peak_bytes), 0: "0"}
    margin = len(labels[CHART_ROWS - 1])
    while len(points) > max(screen.width - margin - 2, 8):
        points = [max(points[i : i + 2]) for i in range(0, len(points), 2)]
    eighths = [round(point / peak_bytes * CHART_ROWS * 8) for point in points]
    screen.blank()
    for row in reversed(range(CHART_ROWS)):
        label = f"{labels.get(row, ''):>{margin}} │"
        screen.lines.append(Text.assemble(label, (chart_row(eighths, row), "cyan")))
    end = units.duration(allocator["duration_ns"] or 0)
    screen.lines.append(Text(" " * (margin + 2) + "0" + end.rjust(len(points) - 1), "dim"))
