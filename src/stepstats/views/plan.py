"""`plan` in a terminal."""

from stepstats.analysis.plan import Chosen, Lowest, Plan, Point
from stepstats.trace import units
from stepstats.views import memory
from stepstats.views.text import Screen, bar

MAX_OPTION_ROWS = 12


def show(screen: Screen, answer: Plan) -> None:
    size = "" if answer["size"] is None else f" at size {answer['size']:,} (predicted)"
    screen.heading(f"Peak {units.size(answer['peak_bytes'])} on {answer['device']}{size}")
    if answer["context_bytes"] is not None:
        screen.say(
            f"It needs {units.size(answer['needed_bytes'])}: what the allocator would reserve, and "
            f"{units.size(answer['context_bytes'])} that is left for CUDA's context."
        )
    if answer["plan"]:
        _chosen(screen, answer, answer["plan"])
    elif answer["lowest"]:
        _lowest(screen, answer, answer["lowest"])
    else:
        _frontier(screen, answer)
    _listed(screen, answer)


def _cost(answer: Plan, cost_ns: int) -> str:
    share = f" ({units.share(cost_ns, answer['step_ns'])})" if answer["step_ns"] and cost_ns else ""
    return units.duration(cost_ns) + share


def _peak(answer: Plan, point: Point) -> str:
    needs = f", and needs {units.size(point['needed_bytes'])}" if answer["context_bytes"] else ""
    return units.size(point["peak_bytes"]) + needs


def _chosen(screen: Screen, answer: Plan, plan: Chosen) -> None:
    limit = units.size(answer["memory_bytes"] or 0)
    if not plan["options"]:
        screen.heading(f"It fits in {limit} as it is")
        return
    screen.heading(f"To fit in {limit}: {plan['summary']}")
    cost = _cost(answer, plan["cost_ns"])
    screen.say(f"The predicted peak is {_peak(answer, plan)}, for about {cost} more a step.")
    if answer["model"]:
        screen.say(f"The plan is for the model {answer['model']}.")
    rows: list[list[str | None]] = [
        [one["kind"].replace("_", " "), one["module"], units.duration(one["cost_ns"] or 0)]
        for one in plan["options"]
    ]
    screen.table(["<Change", "<Module", "Adds"], rows[:MAX_OPTION_ROWS])
    if len(rows) > MAX_OPTION_ROWS:
        screen.say(f"{len(rows) - MAX_OPTION_ROWS} more; the plan's file has all.", "dim")


def _lowest(screen: Screen, answer: Plan, lowest: Lowest) -> None:
    screen.heading(f"No plan fits in {units.size(answer['memory_bytes'] or 0)}")
    screen.say(
        f"The lowest peak is {_peak(answer, lowest)}, for about "
        f"{_cost(answer, lowest['cost_ns'])} more a step: {lowest['summary']}."
    )
    held = (f"{g['name'] or 'unknown'} {units.size(g['bytes'])}" for g in lowest["by_category"])
    screen.say(f"Training then holds: {', '.join(held)}.")
    memory.show_holders(screen, lowest["holders"])
    screen.blank()
    if lowest["closing"]:
        ways = (" with ".join(kinds).replace("_", " ") for kinds in lowest["closing"])
        screen.say(f"Added to that, this would close the gap, by estimate: {'; or '.join(ways)}.")
    else:
        screen.say("No listed option would close the gap. `stepstats fit` finds a batch that fits.")


def _frontier(screen: Screen, answer: Plan) -> None:
    points = answer["frontier"]
    rows: list[list[str | None]] = [
        [
            str(number) if number else "as it is",
            units.size(point["peak_bytes"]),
            bar(point["peak_bytes"] / answer["peak_bytes"]),
            units.size(point["needed_bytes"]) if answer["context_bytes"] else None,
            _cost(answer, point["cost_ns"]),
        ]
        for number, point in enumerate(points)
    ]
    screen.table(["<Plan", "Peak", "", "Needs", "Adds"], rows)
    screen.blank()
    for number, point in enumerate(points[1:], start=1):
        screen.say(f"{number}. {point['summary']}")
    if len(points) == 1:
        screen.say("No change that keeps the results would lower the peak.")
        return
    screen.blank()
    screen.say("These are predictions. `--memory SIZE -o plan.py` writes a plan as code.", "dim")


def _listed(screen: Screen, answer: Plan) -> None:
    options = [option for option in answer["options"] if not option["is_safe"]]
    if options:
        screen.heading("Other options, which no plan applies (--json has their code)")
    for one in options:
        name = one["kind"].replace("_", " ").capitalize()
        screen.say(f"{name}: {units.size(one['saving_bytes'])} less ({one['basis']}).")
        screen.say(one["changes"], "dim", indent=2)
