"""Findings in a terminal, as `summary`, `roofline` and `history` end with them."""

from rich.text import Text

from stepstats.analysis.findings.finding import Finding
from stepstats.trace import units
from stepstats.views.text import Screen, without_folder


def show(screen: Screen, findings: list[Finding]) -> None:
    if findings:
        screen.heading("Findings (savings and costs are estimates)")
    for number, finding in enumerate(findings, 1):
        _finding(screen, number, finding)


def _finding(screen: Screen, number: int, finding: Finding) -> None:
    line = without_folder(finding["line"])
    kind = finding["step_kind"] and f"in {finding['step_kind']} steps"
    place = ", ".join(filter(None, [kind, finding["module"], line]))
    first = len(screen.lines)
    screen.say(finding["title"] + (f" ({place})." if place else "."), indent=3)
    screen.lines[first] = Text(f"{number}. ") + screen.lines[first][3:]
    if finding["saving_ns"] is None and finding["saving_bytes"] is None:
        screen.say(finding["change"], indent=3)
        return
    if finding["saving_ns"] is not None:
        how = "up to" if finding["evidence"].get("is_upper_bound", True) else "about"
        saving = f"{how} {units.duration(finding['saving_ns'])} a step"
    else:
        how = "up to" if finding["kind"] == "fragmentation" else "about"
        saving = f"{how} {units.size(finding['saving_bytes'] or 0)}"
    cost_ns = finding["cost_ns"]
    cost = f", repeating {units.duration(cost_ns)} of work a step" if cost_ns else ""
    screen.say(
        f"Saves {saving}{cost}: {finding['change'][0].lower()}{finding['change'][1:]}", indent=3
    )
