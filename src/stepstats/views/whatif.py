"""`whatif` in a terminal."""

from stepstats.analysis.whatif import WhatIf
from stepstats.trace import units
from stepstats.views.text import Screen


def show(screen: Screen, answer: WhatIf) -> None:
    def per_step(duration_ns: int) -> str:
        return units.duration(duration_ns / answer["steps"])

    replayed_ns, predicted_ns = answer["replayed_ns"], answer["predicted_ns"]
    error = answer["replay_error"] or 0
    saved_ns = replayed_ns - predicted_ns
    change = f"{units.share(abs(saved_ns), replayed_ns)} {'less' if saved_ns > 0 else 'more'}"
    screen.heading(
        f"Predicted step {per_step(predicted_ns)}: {change if saved_ns else 'no change'}"
    )
    screen.say(
        f"Unchanged, the replay takes {per_step(replayed_ns)} against "
        f"{per_step(answer['measured_ns'])} measured, an error of {error:+.1%}."
    )
    rows = [
        [
            speedup["pattern"],
            "removed" if speedup["factor"] is None else f"{speedup['factor']:g}×",
            f"{speedup['ops']:,}",
            per_step(speedup["time_ns"]),
        ]
        for speedup in answer["speedups"]
    ]
    screen.table(["<Pattern", "Faster", "Ops", "Their time per step"], rows)
