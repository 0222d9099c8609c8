"""A loop whose host queues kernels on one stream, worked out by hand as a Trace."""

import polars as pl

from stepstats.trace.joining import concat
from stepstats.trace.making import make_trace
from stepstats.trace.steps import back_to_back

MS = 1_000_000
KERNELS = 8


def loop(load_ms, kernel_ms, *, op_ms=1, steps=6, loading="sleep", lead_in=2):
    """Each step loads, then runs ops that each launch a kernel. The `lead_in` steps are dropped.

    Loading is a "sleep" in the step, a "loader" that is marked, or a sleep "between" steps.
    """
    ops, bounds, host_ns, device_ns = [], [], 0, 0

    def add(op, kind, start_ns, duration_ns, parent=None, **more):
        on_host = kind != "kernel"
        place = {"device": "CPU:0" if on_host else "GPU:0", "lane": "main" if on_host else "stream"}
        times = {"start_ns": start_ns, "duration_ns": duration_ns}
        ops.append({"step": step, "op": op, "kind": kind, "parent": parent} | place | times | more)
        return len(ops) - 1

    for step in range(lead_in + steps):
        began_ns = host_ns + load_ms * MS * (loading == "between")
        if loading == "loader":
            add("next", "range", host_ns, load_ms * MS, phase="data")
        host_ns += load_ms * MS
        for index in range(KERNELS):
            where = {"module": f"layer{index}", "phase": "forward", "line": "loop.py:9"}
            inside = "model" if index else None
            op = add("mm", "op", host_ns, op_ms * MS, flops=10**6, gap_module=inside, **where)
            host_ns += op_ms * MS
            launch = add("cudaLaunchKernel", "launch", host_ns - 1000, 1000, op, **where)
            device_ns = max(device_ns, host_ns)
            add("gemm", "kernel", device_ns, round(kernel_ms * MS), launch, **where)
            device_ns += round(kernel_ms * MS)
        bounds.append({"step": step, "start_ns": began_ns, "end_ns": host_ns})
    rows = pl.DataFrame(ops, infer_schema_length=None).with_columns(node="op")
    whole = back_to_back(make_trace("made up", ops=rows, steps=pl.DataFrame(bounds)))
    return concat([whole.select(step=step) for step in range(lead_in, lead_in + steps)])


def period_ns(load_ms, kernel_ms, op_ms=1):
    """In a long run, the slower of the host and the device sets the pace."""
    return max(load_ms + KERNELS * op_ms, KERNELS * kernel_ms) * MS
