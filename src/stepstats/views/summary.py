"""`summary` in a terminal."""

from stepstats.analysis.generation import Generation
from stepstats.analysis.measures.communication import Communication
from stepstats.analysis.measures.devices import Device
from stepstats.analysis.measures.step_times import StepKind
from stepstats.analysis.summary import Cost, Summary
from stepstats.dialects.gpu.short_names import short_kernel_name
from stepstats.trace import units
from stepstats.views import findings, memory
from stepstats.views.failure import headline
from stepstats.views.text import Screen, bar

MAX_DEVICE_ROWS = 8
MIN_MODULE_ROWS = 4
MIN_CLASS_SHARE = 0.01
# Findings take their room from the tables.
ROWS_BESIDE_FINDINGS = 5


def show(screen: Screen, answer: Summary) -> None:
    for failure in answer["out_of_memory"][:1]:
        screen.say(f"{headline(failure)} `stepstats memory` has the report.", "bold red")
    if not answer["steps"]:
        screen.say("No step is recorded in full, so there is only the run's log to go by.", "dim")
        findings.show(screen, answer["findings"])
        return
    if answer["step_ns"] is not None:
        _time(screen, answer, answer["step_ns"])
    else:
        screen.say("The trace has no ops, so no times; `stepstats record` keeps both.", "dim")
    if answer["peaks"]:
        _memory(screen, answer)
    else:
        screen.blank()
        screen.say(
            "The trace has no memory records; `stepstats memory` says how to get them.", "dim"
        )
        memory.show_resident(screen, answer["resident"], answer["ranks"] > 1)
    findings.show(screen, answer["findings"])


def _time(screen: Screen, answer: Summary, step_ns: int) -> None:
    times, ranks = answer["main_kind"] or answer, answer["ranks"]
    main, *others = answer["step_kinds"]
    steps, kind = times["steps"], f"{main['kind']} " if others else ""
    on_ranks = f" on {ranks} ranks" if ranks > 1 else ""
    basis = f"the median of {steps} {kind}steps" if steps > 1 else f"one {kind}step"
    where = " on the host" if answer["kernels_missing"] else ""
    if answer["out_of_memory"] and not answer["main_kind"]:
        screen.heading(f"The step ran for {units.duration(step_ns)}{where} before it failed")
    else:
        screen.heading(f"Step time {units.duration(step_ns)}{where}, {basis}{on_ranks}")
    if others:
        screen.say(f"Also {', '.join(map(_steps_of_kind, others))}; --kind shows those.")
    if answer["generation"]:
        _generation(screen, answer["generation"])
    if answer["boundaries"]:
        screen.say(f"Steps go by: {'; '.join(answer['boundaries'])}.", "dim")
    busy = [
        (f"rank {device['rank']} " if ranks > 1 else "")
        + f"{device['name']} {units.share(device['busy_share'], 1)}"
        for device in times["devices"][:MAX_DEVICE_ROWS]
        if device["busy_share"] is not None
    ]
    if busy:
        mfu = answer["mfu"]
        used = "" if mfu is None else f" Model FLOPs utilisation: {units.fine_share(mfu)}."
        screen.say(f"Busy: {', '.join(busy)}.{used}")
    whole_ns = times["time_ns"]
    phases = [f"{p['name']} {units.share(p['time_ns'], whole_ns)}" for p in times["phases"]]
    if phases:
        label = "Accelerator time" if answer["time_on"] == "accelerator" else "Op time"
        screen.say(f"{label}: {', '.join(phases)}.")
    classes = [
        f"{cost['name']} {units.share(cost['time_ns'], whole_ns)}"
        for cost in times["classes"]
        if cost["time_ns"] >= whole_ns * MIN_CLASS_SHARE
    ]
    if classes:
        screen.say(f"By class: {', '.join(classes)}.")
    if times["communication"]:
        _communication(screen, times["communication"], steps)

    def row(cost: Cost) -> list[str | None]:
        parts_ns = (cost["forward_ns"], cost["backward_ns"], cost["time_ns"])
        times = [units.duration(ns / steps / ranks) if ns else None for ns in parts_ns]
        share = cost["time_ns"] / whole_ns
        return [short_kernel_name(cost["name"]), *times, units.share(share, 1), bar(share)]

    _accelerators(screen, times["devices"], ranks)
    limit = ROWS_BESIDE_FINDINGS if answer["findings"] else None
    figures = ["Forward", "Backward", "Per step", "Share", ""]
    screen.table(["<Module", *figures], [row(cost) for cost in times["modules"][:limit]])
    # A compiled or functional model has too few modules to say much.
    if len(times["modules"]) < MIN_MODULE_ROWS:
        screen.table(["<Op", *figures], [row(cost) for cost in times["top_ops"][:limit]])


def _steps_of_kind(kind: StepKind) -> str:
    steps = units.count(kind["count"], f"{kind['kind']} step")
    return f"{steps} of {units.duration(kind['step_ns'])}"


def _communication(screen: Screen, answer: Communication, steps: int) -> None:
    exposed, overlapped = (
        units.duration(ns / steps / answer["devices"])
        for ns in (answer["exposed_ns"], answer["overlapped_ns"])
    )
    each = " and device" if answer["devices"] > 1 else ""
    screen.say(f"Communication per step{each}: {exposed} exposed, {overlapped} beside compute.")


def _generation(screen: Screen, answer: Generation) -> None:
    claims = []
    if (first_ns := answer["first_token_ns"]) is not None:
        claims.append(f"{units.duration(first_ns)} to the first token")
    if (each_ns := answer["per_token_ns"]) is not None:
        claims.append(f"{units.duration(each_ns)} a token")
    if cache_bytes := answer["cache_bytes"]:
        growth_bytes = answer["cache_growth_bytes"]
        grows = f" that grows by {units.size(growth_bytes)} a token" if growth_bytes else ""
        claims.append(f"a cache of {units.size(cache_bytes)}{grows}")
    screen.say(f"Generation: {', '.join(claims)}.")


def _accelerators(screen: Screen, devices: list[Device], ranks: int) -> None:
    """Each one's step, as shares. Work on several streams can overlap."""
    rows: list[list[str | None]] = []
    for device in devices[:MAX_DEVICE_ROWS]:
        if (causes := device["idle_causes_ns"]) is not None:
            idle_ns = sum(causes.values())
            parts_ns = (
                device["compute_ns"],
                device["copy_ns"],
                device["communication_ns"],
                idle_ns,
            )
            worst = sorted(causes.items(), key=lambda cause: -cause[1])[:2]
            rank = f"rank {device['rank']} " if ranks > 1 else ""
            rows.append(
                [
                    rank + device["name"],
                    *(units.share(ns or 0, device["busy_ns"] + idle_ns) for ns in parts_ns),
                    ", ".join(
                        f"{cause.replace('_', ' ')} {units.share(ns, device['busy_ns'] + idle_ns)}"
                        for cause, ns in worst
                        if ns
                    ),
                ]
            )
    screen.table(["<Device", "Compute", "Copies", "Comms", "Idle", "<Waiting for"], rows)


def _memory(screen: Screen, answer: Summary) -> None:
    peak, *others = sorted(answer["peaks"], key=lambda peak: not peak["scarcest"])
    memory.show_peak(screen, peak, answer["ranks"] > 1)
    categories = [
        f"{group['name'] or 'unknown'} {units.share(group['bytes'], peak['peak_bytes'])}"
        for group in peak["by_category"]
    ]
    if any(group["name"] for group in peak["by_category"]):
        screen.say(f"Held as: {', '.join(categories)}.")
    memory.show_resident(screen, answer["resident"], answer["ranks"] > 1)
    memory.show_holders(screen, peak["largest_holders"])
    if others:
        screen.say(f"`stepstats memory` shows {units.count(len(others), 'more allocator')}.", "dim")
