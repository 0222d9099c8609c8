"""`path` in a terminal."""

from stepstats.analysis.path import Part, Path
from stepstats.trace import units
from stepstats.views.kernels import told_apart
from stepstats.views.text import Screen, bar

MODULE_ROWS = 8


def show(screen: Screen, answer: Path) -> None:
    steps, length_ns = answer["steps"], answer["length_ns"]
    screen.heading(
        f"Critical path {units.duration(length_ns / steps)} per step: "
        f"{units.share(answer['work_ns'], length_ns)} work, "
        f"{units.share(answer['wait_ns'], length_ns)} waiting"
    )
    if answer["dataflow_ns"] is not None:
        screen.say(
            f"On unlimited hardware, dataflow alone would take "
            f"{units.duration(answer['dataflow_ns'] / steps)}."
        )

    def row(part: Part) -> list[str | None]:
        share = (part["work_ns"] + part["wait_ns"]) / length_ns
        times = [
            units.duration(ns / steps) if ns else None for ns in (part["work_ns"], part["wait_ns"])
        ]
        return [part["name"], *times, units.share(share, 1), bar(share)]

    figures = ["Work", "Waiting", "Share", ""]
    screen.table(["<On the path", *figures], [row(part) for part in answer["parts"]])
    if any(not part["name"].startswith("(") for part in answer["modules"]):
        screen.table(["<Module", *figures], [row(part) for part in answer["modules"][:MODULE_ROWS]])
    longest = sorted(answer["nodes"], key=lambda node: -node["work_ns"])
    ops = [node["op"] for node in longest] + [node["op"] for node in answer["off_path"]]
    labels = dict(zip(ops, told_apart(ops), strict=True))
    screen.table(
        ["<Longest on the path", "<Module", "Step", "Work"],
        [
            [labels[n["op"]], n["module"], str(n["step"]), units.duration(n["work_ns"])]
            for n in longest
            if n["step"] is not None
        ],
    )
    screen.table(
        ["<Longest off the path", "<Module", "Step", "Takes", "Slack"],
        [
            [
                labels[n["op"]],
                n["module"],
                str(n["step"]),
                units.duration(n["duration_ns"]),
                units.duration(n["slack_ns"]),
            ]
            for n in answer["off_path"]
        ],
    )
