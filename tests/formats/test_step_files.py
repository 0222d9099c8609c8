"""A recording's files are read as one batch, which must give what reading each alone gives."""

import shutil

import polars as pl
import pytest
from helpers import FIXTURES, SHARED, needs_shared
from polars.testing import assert_frame_equal

import stepstats
from stepstats.formats import readers, step_files
from stepstats.formats.runmetadata import details, read, write
from stepstats.messages import ExecutorOpts, RunMetadata
from stepstats.trace.joining import concat
from stepstats.trace.model import changed, tables_of

RECORDING = FIXTURES / "recording-v1"


def saved(traces, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for trace in traces:
        rank, step = trace.steps.select("rank", "step").row(0)
        payload = write.to_payload(trace, ExecutorOpts(record_timeline=True))
        (folder / f"step-{step:06}-rank-{rank:04}.pb").write_bytes(payload)
    return folder


def with_long_names(folder):
    trace = stepstats.load(RECORDING)
    trace = changed(trace, ops=trace.ops.with_columns(module="deep." * 50 + pl.col("module")))
    return saved([trace.select(step=step) for step in (1, 2)], folder)


@pytest.mark.parametrize(
    ("folder_in", "batch_bytes"),
    [
        (lambda _: RECORDING, 1),
        (lambda _: FIXTURES / "jobs/gloo-recording", read.BATCH_BYTES),
        (with_long_names, read.BATCH_BYTES),
    ],
)
def test_a_batch_has_the_tables_of_its_files(tmp_path, monkeypatch, folder_in, batch_bytes):
    monkeypatch.setattr(read, "BATCH_BYTES", batch_bytes)
    sources = list(map(readers.open_source, sorted(folder_in(tmp_path).glob("*.pb"))))
    together, apart = step_files.together(sources), concat(list(map(readers.read, sources)))
    assert together.warnings == apart.warnings
    for name, rows in tables_of(apart).items():
        assert_frame_equal(getattr(together, name), rows)


def later_copies(path, count):
    """One real step over again, a second apart, with the same addresses."""
    for copy in range(count):
        message = RunMetadata.FromString(path.read_bytes())
        for node in (node for device in message.step_stats.dev_stats for node in device.node_stats):
            node.all_start_micros += copy * 10**6
            node.all_start_nanos += copy * 10**9 * bool(node.all_start_nanos)
            for record in (record for used in node.memory for record in used.allocation_records):
                record.alloc_micros += copy * 10**6
        yield message


SESSIONS = ["tf221-cluster-2workers.pb", "tf221-while-loop.pb", "tf221-bfc.pb", "tfprof-2016.pb"]


@pytest.mark.parametrize(
    "path",
    [
        FIXTURES / "traces/runmetadata.pb",
        *(pytest.param(SHARED / "runmetadata" / name, marks=needs_shared) for name in SESSIONS),
    ],
)
def test_a_batch_of_a_sessions_steps_has_the_tables_of_each(path):
    payloads = [
        message.SerializeToString() + details.encode_header(2 * step + 1, 3, probe_ns=step + 1)
        for step, message in enumerate(later_copies(path, 3))
    ]
    together, apart = read._at_once(payloads, []), concat(list(map(read.from_payload, payloads)))
    assert together.warnings == apart.warnings
    assert together.steps.select("rank", "step", "probe_ns").row(-1) == (3, 5, 3)
    # An order means something only within its step.
    orders = pl.col("^(alloc|free)_order$") - pl.min("alloc_order").over("step")
    for name, rows in tables_of(apart).items():
        both = [getattr(together, name), rows]
        both = [one.with_columns(orders) for one in both] if name == "allocations" else both
        assert_frame_equal(*both, check_row_order=name != "allocators")


@pytest.mark.parametrize("change", ["node", "memory", "clock"])
def test_unlike_steps_of_a_session_are_read_one_by_one(change):
    first, second = later_copies(FIXTURES / "traces/runmetadata.pb", 2)
    nodes = second.step_stats.dev_stats[0].node_stats
    if change == "node":
        nodes[0].node_name = "another"
    elif change == "clock":
        nodes[0].all_start_nanos += 10**13
    else:
        for node in nodes:
            node.ClearField("memory")
    payloads = [first.SerializeToString(), second.SerializeToString()]
    assert read._at_once(payloads, []) is None
    assert read.from_payloads(payloads).steps["step"].to_list() == [0, 1]


def test_a_link_into_the_next_file_is_damage(tmp_path):
    first, second = (stepstats.load(RECORDING, step=step) for step in (1, 2))
    first = changed(first, ops=first.ops.with_columns(forward_op=len(first.ops)))
    trace = stepstats.load(saved([first, second], tmp_path))
    assert trace.steps["step"].to_list() == [2] and "forward_op points outside" in trace.warnings[0]


def test_a_folder_named_profile_makes_no_ranks_of_steps(tmp_path):
    folder = shutil.copytree(RECORDING, tmp_path / "profile/first")
    for file in list(folder.iterdir()):
        file.rename(folder / f"renamed-{file.name}")
    assert stepstats.load(folder).steps.select("rank", "step").rows() == [(0, 1), (0, 2)]
