"""`history` in a terminal."""

from collections.abc import Callable
from itertools import pairwise

from rich.text import Text

from stepstats.analysis.history import Overview, RankRun
from stepstats.analysis.history.no_exit import signal_name
from stepstats.analysis.history.stretches import Stretch
from stepstats.trace import units
from stepstats.trace.run_log import Ending, Window
from stepstats.views import findings
from stepstats.views.text import Screen, chart_row, known

MAX_RANK_ROWS, MAX_WINDOWS, MAX_STEP_ROWS = 8, 8, 12
_LABEL_WIDTH = 10
_REASONS = {
    "evaluation": "an evaluation",
    "every": "--every",
    "slower": "--when-slower",
    "grown": "--when-grown",
    "asked": "record-now",
}
# By a key of the stretches: its title, its unit, and how many lines high it is drawn.
_CHARTS: dict[str, tuple[str, Callable[[float], str], int]] = {
    "duration_ns": ("Mean step time", units.duration, 4),
    "input_ns": ("Wait for input", units.duration, 2),
    "gc_ns": ("Garbage collection", units.duration, 2),
    "queued_ns": ("Wait for a core, which the machine's other work causes", units.duration, 2),
    "allocated_bytes": ("Allocated on the device", units.size, 3),
    "rss_bytes": ("Resident memory", units.size, 3),
    "workers_rss_bytes": ("The workers' resident memory", units.size, 2),
}
# A part of the step is drawn if it ever takes this share of it.
_MIN_SHARE = 0.1


def show(screen: Screen, answer: Overview) -> None:
    runs = answer["ranks"]
    run = _to_draw(answer)
    if len(runs) > 1:
        screen.heading(f"{len(runs):,} ranks")
        _ranks(screen, runs, run)
    whose = f"Rank {run['rank']}: " if len(runs) > 1 or run["rank"] else ""
    if not answer["has_log"]:
        screen.heading(
            f"{whose}{units.count(run['steps'], 'recorded step')}, and no log of the run"
        )
        _steps(screen, run["stretches"])
        return
    screen.heading(whose + headline(run))
    for kind in run["step_kinds"]:
        screen.say(
            f"{units.count(kind['count'], kind['kind'] + ' step')}: median "
            f"{units.duration(kind['step_ns'])}, mean {units.duration(kind['mean_ns'])}."
        )
    if {"train", "eval"} <= {kind["kind"] for kind in run["step_kinds"]}:
        screen.say("Where it is not recorded in full, a whole evaluation is one step.", "dim")
    windows = [window for window in answer["windows"] if window["rank"] == run["rank"]]
    if run["stretches"]:
        _charts(screen, run, windows)
    if windows:
        more = f", and {len(windows) - MAX_WINDOWS:,} more" if windows[MAX_WINDOWS:] else ""
        screen.blank()
        screen.say(f"Recorded in full (^): {', '.join(map(_window, windows[:MAX_WINDOWS]))}{more}.")
    findings.show(screen, answer["findings"])
    if not answer["findings"]:
        screen.blank()
        screen.say(verdict(answer))


def headline(run: RankRun) -> str:
    elapsed = f" in {_elapsed(run['elapsed_ns'])}" if run["elapsed_ns"] else ""
    return f"{units.count(run['steps'], 'step')}{elapsed}; {_ending(run['ending'])}"


def cause(window: Window) -> str | None:
    """What opened it. None for the first."""
    return _REASONS.get(window["reason"] or "")


def _ending(how: Ending) -> str:
    signal = signal_name(how["signal"]) if how["signal"] else None
    memory = ", out of memory" if how["out_of_memory"] else ""
    return {
        "running": "still running",
        "exited": "exited",
        "failed": f"ended by {how['cause'] or signal}{memory}",
        "no_exit": "ended without exiting",
        "stopped": f"the log stopped before the job did ({how['cause']})",
        "unknown": "still running, or ended without exiting",
    }[how["state"]]


def verdict(answer: Overview) -> str:
    """What it means that there is no finding."""
    if not any(run["is_judged"] for run in answer["ranks"]):
        return "There are too few comparable steps to tell a trend from noise."
    return "No lasting growth or slowdown stands out, and no stalls."


def _elapsed(elapsed_ns: int) -> str:
    minutes = round(elapsed_ns / 60e9)
    if minutes < 5:
        return units.duration(elapsed_ns)
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"


def _to_draw(answer: Overview) -> RankRun:
    """The rank that the first finding is about."""
    ranks = [finding["evidence"]["rank"] for finding in answer["findings"]]
    return next((run for run in answer["ranks"] if [run["rank"]] == ranks[:1]), answer["ranks"][0])


def _ranks(screen: Screen, runs: list[RankRun], drawn: RankRun) -> None:
    def row(run: RankRun) -> list[str | None]:
        main = run["step_kinds"][:1]
        rss_bytes = run["stretches"][-1]["rss_bytes"] if run["stretches"] else None
        return [
            str(run["rank"]),
            f"{run['steps']:,}",
            units.duration(main[0]["step_ns"]) if main else None,
            known(units.size, rss_bytes),
            None if run["ending"]["state"] == "unknown" else _ending(run["ending"]),
        ]

    shown = sorted(runs, key=lambda run: run is not drawn)[:MAX_RANK_ROWS]
    rows = [row(run) for run in sorted(shown, key=lambda run: run["rank"])]
    screen.table(["Rank", "Steps", "Median", "Resident", "<End"], rows)
    screen.say("--rank draws another rank.", "dim")


def _steps(screen: Screen, stretches: list[Stretch]) -> None:
    rows = [
        [
            _span(one["first_step"], one["last_step"]),
            known(units.duration, one["duration_ns"]),
            known(units.size, one["peak_bytes"]),
        ]
        for one in stretches[:MAX_STEP_ROWS]
    ]
    screen.table(["Step", "Time", "Peak"], rows)
    if stretches[MAX_STEP_ROWS:]:
        screen.say("--json has the rest.", "dim")


def _charts(screen: Screen, run: RankRun, windows: list[Window]) -> None:
    stretches = run["stretches"]
    width = max(min(screen.width - _LABEL_WIDTH - 1, len(stretches)), 1)
    cuts = [column * len(stretches) // width for column in range(width + 1)]
    columns = [stretches[first:last] for first, last in pairwise(cuts)]

    def values(key: str) -> list[int | None]:
        """The highest in each column, so that a stall is never averaged away here."""
        found = ([value for one in own if (value := one.get(key)) is not None] for own in columns)
        return [max(own, default=None) for own in found]  # type: ignore[type-var,misc]

    for key in _CHARTS:
        title, unit, height = _CHARTS[key]
        least = [
            _MIN_SHARE * (ns or 0) if key.endswith("_ns") else 0 for ns in values("duration_ns")
        ]
        if any(value and value > floor for value, floor in zip(values(key), least, strict=True)):
            is_one_of_several = key == "duration_ns" and run["step_kinds"][1:]
            screen.heading(
                title + (f" ({run['step_kinds'][0]['kind']})" if is_one_of_several else "")
            )
            _chart(screen, values(key), unit, height)
    marks = "".join(
        "^"
        if any(
            window["first_step"] <= own[-1]["last_step"]
            and window["last_step"] >= own[0]["first_step"]
            for window in windows
        )
        else "─"
        for own in columns
    )
    first, last = (f"{step:,}" for step in (stretches[0]["first_step"], stretches[-1]["last_step"]))
    ends = first + last.rjust(max(width - len(first), len(last) + 1))
    screen.lines.append(Text(f"{'':{_LABEL_WIDTH}} {marks}", "dim"))
    screen.lines.append(Text(f"{'step':>{_LABEL_WIDTH}} {ends}", "dim"))


def _chart(
    screen: Screen, values: list[int | None], unit: Callable[[float], str], height: int
) -> None:
    """Bars from zero, so that their heights compare. A column with no value is blank."""
    top = max(filter(None, values))
    eighths = [max(round(value / top * height * 8), 1) if value else 0 for value in values]
    for line in reversed(range(height)):
        label = unit(top) if line == height - 1 else "" if line else "0"
        screen.lines.append(Text(f"{label:>{_LABEL_WIDTH}} {chart_row(eighths, line)}".rstrip()))


def _window(window: Window) -> str:
    reason = cause(window)
    return _span(window["first_step"], window["last_step"]) + (f" ({reason})" if reason else "")


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"
