"""Every command takes the same allocator for the scarcest."""

import polars as pl
import pytest

import stepstats
from stepstats.analysis.ranks.digest import digest
from stepstats.trace.making import make_trace
from stepstats.views.report import data

HOST = ("cpu", "CPU:0", 9000)
# A runtime can list pinned memory, which is the host's, under the accelerator that reads it.
PINNED = ("cuda_host_bfc", "GPU:0", 5000)
SMALL, LARGE = ("GPU_0_bfc", "GPU:0", 1000), ("GPU_1_bfc", "GPU:1", 2000)


def holding(allocators, scale=1):
    buffers = pl.DataFrame(allocators, ["allocator", "device", "bytes"], orient="row")
    return make_trace(
        "made up",
        ops=pl.DataFrame([{"op": "A", "device": "CPU:0", "start_ns": 0, "duration_ns": 10}]),
        allocations=buffers.with_columns(pl.col("bytes") * scale, alloc_ns=1, free_ns=9, op_id=0),
    )


@pytest.mark.parametrize(
    ("allocators", "scarcest"),
    [([HOST, PINNED, SMALL, LARGE], LARGE), ([PINNED, SMALL], SMALL), ([PINNED, HOST], HOST)],
)
def test_an_accelerator_comes_before_the_host_and_its_pinned_memory(allocators, scarcest):
    trace, (name, _, peak_bytes) = holding(allocators), scarcest
    page = data.of(trace, trace, "title")
    assert [peak["name"] for peak in page["summary"]["peaks"] if peak["scarcest"]] == [name]
    assert page["steps"][0]["allocators"][0]["name"] == name
    assert page["diff"]["peak"]["base_bytes"] == peak_bytes
    assert digest(trace).steps["peak_bytes"].to_list() == [peak_bytes]
    assert stepstats.fit({1: trace, 2: holding(allocators, 2)}, at=3)["allocator"] == name
