"""Nsight Systems' export, and the refusals of other profilers' files."""

import gzip
import json
import random
import sqlite3
import sys
import tarfile
from contextlib import closing

import polars as pl
import pytest
from helpers import FIXTURES, SHARED
from nsight_exports import Export, Process, train

import stepstats
from stepstats.cli.main import main
from stepstats.dialects.gpu import nvtx
from stepstats.formats import step_finding

REAL = SHARED.parent / "gpu_traces" / "real" / "nsys-h100-2gpu.sqlite"
MS = 10**6


def training(path, names=("step 0", "step 1"), origin_ns=None, **variables):
    export = Export(origin_ns)
    train(Process(export, 40), MS, 10 * MS, MS // 2, names)
    for name, value in variables.items():
        export.add(
            "META_DATA_CAPTURE", name="PROCESS_0:ENVIRONMENT_VARIABLE", value=f'{name}="{value}"'
        )
    return export.save(path)


@pytest.fixture
def refusal(capsys, monkeypatch):
    def refusal(path):
        monkeypatch.setattr(sys, "argv", ["stepstats", "summary", str(path)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, error = capsys.readouterr()
        assert (ending.value.code, out, error.count("\n")) == (2, "", 1)
        return error

    return refusal


def kernels(trace, *columns):
    return trace.ops.filter(kind="kernel").sort("rank", "start_ns").select(columns).rows()


@pytest.mark.parametrize(
    ("seed", "name"),
    [
        (0, "step {}"),
        pytest.param(1, "iteration{}", marks=pytest.mark.slow),
        (2, "train_step"),
        pytest.param(3, "ProfilerStep#{}, op_id = 9", marks=pytest.mark.slow),
    ],
)
def test_processes_become_ranks_with_steps_phases_and_devices(tmp_path, seed, name):
    rng = random.Random(seed)
    origin_ns, period_ns = 17 * 10**17 + rng.randrange(10**15), rng.randrange(2, 50) * MS
    first, count, pids = rng.randrange(500), rng.randrange(3, 6), rng.sample(range(9, 9000), 3)
    lengths = [rng.randrange(10_000, period_ns // 10) for _ in range(2)]
    export = Export(origin_ns)
    for gpu in rng.sample(range(2), 2):
        # Each process sees only its own GPU, as under CUDA_VISIBLE_DEVICES.
        process, start_ns = Process(export, pids[gpu]), MS + rng.randrange(MS)
        export.add("TARGET_INFO_CUDA_DEVICE", pid=pids[gpu], cudaId=0, gpuId=gpu)
        export.add("TARGET_INFO_GPU", id=gpu, name=f"Model {gpu}", totalMemory=gpu + 1 << 30)
        process.range("epoch", start_ns - 5, start_ns + count * period_ns)
        train(
            process,
            start_ns,
            period_ns,
            lengths[gpu],
            [name.format(first + n) for n in range(count)],
        )
    Process(export, pids[2]).range("a loader's worker", MS, 2 * MS)
    trace = stepstats.load(export.save(tmp_path / "x"))

    numbers = [n + first * ("{}" in name) for n in range(count)]
    assert trace.steps.select("rank", "step").rows() == [(r, n) for r in (0, 1) for n in numbers]
    assert trace.steps.select("kind", "boundary").unique().rows() == [("train", nvtx.BOUNDARY)]
    assert origin_ns + MS <= trace.steps["start_ns"].min() < origin_ns + 2 * MS
    assert kernels(trace, "rank", "step", "phase", "duration_ns") == [
        (rank, number, phase, lengths[rank])
        for rank in (0, 1)
        for number in numbers
        for phase in ("forward", "backward", "optimizer")
    ]
    assert trace.devices.select("rank", "name", "memory_bytes").rows() == [
        (0, "Model 0", 2**30),
        (1, "Model 1", 2**31),
    ]
    copies = trace.ops.filter(kind="copy").select("op", "moved_bytes", "phase").unique().rows()
    assert copies == [("Memcpy HtoD (Pinned -> Device)", 4096, "other")]
    summary = stepstats.summary(trace)
    assert summary["step_ns"] == period_ns
    busy = {d["rank"]: d["busy_ns"] for d in summary["devices"] if d["kind"] == "gpu"}
    assert busy == {rank: 5 * count * lengths[rank] for rank in (0, 1)}
    assert "1 process that ran nothing" in trace.warnings[0]
    assert f"{pids[0]}, {pids[1]}" in trace.warnings[1]


def test_without_ranges_for_steps_they_come_from_repetition(tmp_path):
    export = Export()
    process = Process(export, 40)
    train(process, MS, 10 * MS, MS // 2, [None] * 4)
    # These are named as steps are, and hold only the update or the copy.
    for n in range(4):
        process.range("step", 8 * MS + n * 10 * MS, 9 * MS + n * 10 * MS)
        process.range(f"batch {n}", MS + n * 10 * MS, 2 * MS + n * 10 * MS)
    trace = stepstats.load(export.save(tmp_path / "x"))
    assert trace.steps["boundary"].to_list() == [step_finding.REPETITION] * 4
    assert stepstats.summary(trace)["step_ns"] == 10 * MS


def test_work_before_and_after_the_marked_steps_is_part_of_none(tmp_path):
    trace = stepstats.load(training(tmp_path / "x", [None, None, "iter 2", "iter 3", None]))
    # The first kernel is the last one of the warm-up, and still runs as step 2 begins.
    assert [step for (step,) in kernels(trace, "step")] == [None, 2, 2, 2, 3, 3, 3]
    assert "left out the GPU's work" in trace.warnings[0]
    assert stepstats.summary(trace)["step_ns"] == 10 * MS


def test_pytorchs_own_ranges_are_ops(tmp_path):
    export = Export()
    process = Process(export, 40)
    sizes = "sizes = [[8, 16], [16, 32]], input_op_ids = [(1,0), (2,0)]"
    process.range(f"aten::mm, seq = 5, op_id = 3, {sizes}", 10_000, 20_000)
    process.kernel("ampere_sgemm", 11_000, 30_000, 700)
    process.range("autograd::engine::evaluate_function: MmBackward0, op_id = 4", 40_000, 60_000, 1)
    process.range("MmBackward0, seq = 5, op_id = 5", 41_000, 59_000, 1)
    process.range("aten::mm, op_id = 6", 42_000, 58_000, 1)
    process.kernel("ampere_sgemm", 43_000, 70_000, 900, thread=1)
    process.range("mine::label", 80_000, 90_000)
    process.call("cudaStreamSynchronize_ptsz", 81_000)
    process.range("never closed", 85_000, None)
    trace = stepstats.load(export.save(tmp_path / "x"))
    products = trace.ops.filter(op="aten::mm").select("kind", "phase", "flops").rows()
    assert products == [("op", "forward", 2 * 8 * 16 * 32), ("op", "backward", None)]
    kinds = dict(trace.ops.select("op", "kind").rows())
    assert (kinds["mine::label"], kinds["cudaStreamSynchronize"]) == ("range", "sync")
    first = stepstats.top(trace)["rows"][0]
    assert (first["name"], first["device_ns"]) == ("aten::mm", 1600)
    assert trace.warnings == ("set aside 1 NVTX range that never ended",)


def test_graphs_waits_and_two_gpus_of_one_process(tmp_path):
    export = Export()
    process = Process(export, 40)
    process.on_device("GRAPH_TRACE", process.call("cudaGraphLaunch", MS), 2 * MS, MS, graphId=3)
    by_node = process.call("cudaGraphLaunch", 3 * MS)
    process.on_device("GRAPH_TRACE", by_node, 4 * MS, 2 * MS, graphId=4)
    for n, name in enumerate(["first", "second"]):
        process.on_device("KERNEL", by_node, (4 + n) * MS, MS // 2, shortName=export.string(name))
    process.on_device("CUDA_EVENT", process.call("cudaEventRecord", 3 * MS + 5000), 0, 0, eventId=8)
    wait = process.call("cudaStreamWaitEvent", 3 * MS + 10_000)
    process.on_device("SYNCHRONIZATION", wait, 3 * MS + 10_500, 900, 9, syncType=2, eventId=8)
    process.kernel("ncclDevKernel_AllReduce_Sum", 3 * MS + 20_000, 6 * MS, MS, stream=9)
    process.kernel("elsewhere", 7 * MS, 8 * MS, MS // 4, deviceId=1)
    trace = stepstats.load(export.save(tmp_path / "x"))
    assert kernels(trace, "op") == [("CUDA graph 3",), ("first",), ("second",), ("elsewhere",)]
    assert "1 CUDA graph replay" in trace.warnings[0]
    busy = {d["name"]: d["busy_ns"] for d in stepstats.summary(trace)["devices"]}
    assert (busy["GPU:0"], busy["GPU:1"]) == (3 * MS, MS // 4)
    ((producer, consumer),) = trace.edges.select("producer", "consumer").rows()
    assert (trace.ops["op"][producer], trace.ops["kind"][consumer]) == ("second", "collective")
    assert trace.collectives["call"].to_list() == ["all_reduce"]


def test_a_file_for_each_rank_has_its_launchers_rank(tmp_path):
    for rank, name in enumerate("ba"):
        training(tmp_path / name, origin_ns=17 * 10**17 + rank, RANK=rank + 2, WORLD_SIZE=4, KEY=7)
    trace = stepstats.load(tmp_path)
    assert trace.runs.select("rank", "world_size").sort("rank").rows() == [(2, 4), (3, 4)]
    assert trace.steps.select("rank", "step").rows() == [(2, 0), (2, 1), (3, 0), (3, 1)]


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_reading_writes_nothing_even_on_a_read_only_folder(tmp_path, journal):
    folder = tmp_path / "odd ?#% name"
    folder.mkdir()
    path = training(folder / "run.sqlite")
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA journal_mode = {journal}")
    with closing(sqlite3.connect(folder / "metrics.db")) as database:
        database.execute("CREATE TABLE runs (loss)")
    (folder / "run.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 2025")
    with tarfile.open(tmp_path / "job.tar.gz", "w:gz") as archive:
        archive.add(folder, "job")
    before = folder.stat().st_mtime_ns, path.read_bytes()
    folder.chmod(0o555)
    try:
        traces = [stepstats.load(place) for place in (folder, tmp_path / "job.tar.gz")]
    finally:
        folder.chmod(0o755)
    assert (folder.stat().st_mtime_ns, path.read_bytes()) == before
    assert [(len(kernels(trace, "op")), trace.warnings) for trace in traces] == [(6, ())] * 2


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_a_locked_database_is_refused(refusal, tmp_path, journal):
    path = training(tmp_path / "x")
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute(f"PRAGMA journal_mode = {journal}")
        writer.execute("DELETE FROM NVTX_EVENTS")
        writer.execute("BEGIN EXCLUSIVE")
        assert "is locked" in refusal(path)


def test_damaged_foreign_and_empty_databases_are_refused(refusal, tmp_path):
    whole, path = training(tmp_path / "whole").read_bytes(), tmp_path / "x"
    for content in (whole[:60], whole[:-1], whole[:-512], whole[:512].ljust(len(whole), b"\xff")):
        path.write_bytes(content)
        assert "damaged" in refusal(path)
    for table, words in [("runs", "not from Nsight"), ("rocpd_kernel_dispatch", "rocprof")]:
        with closing(sqlite3.connect(tmp_path / table)) as database:
            database.execute(f"CREATE TABLE {table} (id)")
        path.write_bytes(gzip.compress((tmp_path / table).read_bytes()))
        assert words in refusal(tmp_path / table)
        assert words in refusal(path)
    assert "--trace=cuda" in refusal(Export(origin_ns=1).save(tmp_path / "empty"))


def test_values_of_the_wrong_type_are_set_aside(tmp_path):
    path = training(tmp_path / "x")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET start = 'x' WHERE rowid = 1")
        database.execute("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET end = 0 WHERE rowid = 2")
        database.execute(
            "UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET demangledName = 1.5 WHERE rowid = 3"
        )
    trace = stepstats.load(path)
    assert trace.warnings == ("set aside 2 events with impossible times",)
    assert kernels(trace, "op")[0] == ("(unnamed)",)


def _pprof():
    types = b"\n\x04\x08\x01\x10\x02\n\x04\x08\x03\x10\x04"
    strings = [b"", b"allocations", b"count", b"space", b"bytes"]
    table = b"".join(b"\x32%c%b" % (len(text), text) for text in strings)
    return gzip.compress(types + b"\x12\x06\x08\x01\x10\x01\x10\x40" + table)


_ROCPROF_EVENTS = [
    {"args": {"name": "CPU HIP API"}, "ph": "M", "pid": 2, "name": "process_name"},
    {"ph": "X", "name": "hipMemcpy", "pid": 2, "tid": 5, "ts": "10", "dur": "4"},
]
_CHAKRA = {"schema": "1.1.1-chakra.0.0.4", "pid": 7, "nodes": [{"id": 3, "name": "aten::mm"}]}
OTHERS = [
    (b"NVIDIA Tegra Profiler Report 2025@1\n\x0b", "`nsys export --type sqlite -o 'my run.sqlite'"),
    (b'"Index","KernelName","gpu-id","queue-id"\n0,"gemm",0,0\n', "rocprof"),
    (b'"Kind","Agent_Id","Queue_Id","Kernel_Id"\n"KERNEL_DISPATCH",1,1,1\n', "rocprof"),
    (b'"Name","Calls","TotalDurationNs"\n"gemm",1,5\n', "rocprof"),
    (b'{"rocprofiler-sdk-tool": [{"metadata": {"pid": 7}}]}', "rocprof"),
    (json.dumps({"traceEvents": _ROCPROF_EVENTS}).encode(), "rocprof"),
    (json.dumps(_CHAKRA).encode(), "Chakra"),
    (b"\x07\n\x050.0.4\x08\x08\x01\x12\x02mm\x18\x04", "Chakra"),
    (b"\x1f\x12\x1d\n\x06schema\xea\x01\x121.0.2-chakra.0.0.4", "Chakra"),
    (_pprof(), "JAX's device memory profile"),
]


@pytest.mark.parametrize(("content", "words"), OTHERS, ids=range(len(OTHERS)))
def test_another_profilers_file_is_named_with_what_to_do(refusal, tmp_path, content, words):
    (tmp_path / "my run.out").write_bytes(content)
    for path in (tmp_path / "my run.out", tmp_path):
        line = refusal(path)
        assert words in line
        assert "nsys export" in line or "stepstats record" in line
    (tmp_path / "trace").write_bytes((FIXTURES / "traces" / "runmetadata.pb").read_bytes())
    assert stepstats.load(tmp_path).format == "RunMetadata"


@pytest.mark.skipif(not REAL.exists(), reason="../shared/gpu_traces is absent")
def test_a_real_export():
    trace = stepstats.load(REAL)
    counts = dict(trace.ops["kind"].value_counts().rows())
    assert (counts["kernel"], counts["copy"], counts["memset"]) == (3442, 904, 22)
    busy = [d["busy_ns"] for d in stepstats.summary(trace)["devices"] if d["kind"] == "gpu"]
    assert sorted(busy) == [962_810_705, 962_890_247]
    times = (
        trace.ops.filter(kind="kernel").group_by("kernel_class").agg(pl.col("duration_ns").sum())
    )
    assert dict(times.rows()).get("other", 0) < 0.05 * times["duration_ns"].sum()


def test_the_files_of_two_machines_are_ranks_of_one_job(tmp_path):
    for machine in range(2):
        export = Export(origin_ns=17 * 10**17 + machine * 1000)
        for gpu in range(2):
            train(Process(export, 40 + gpu, gpu), MS, 10 * MS, 1000 * (machine + 1), ["step 5"])
        export.save(tmp_path / f"node{machine}.sqlite")
    found = set(kernels(stepstats.load(tmp_path), "rank", "step", "duration_ns"))
    assert found == {(0, 5, 1000), (1, 5, 1000), (2, 5, 2000), (3, 5, 2000)}
    assert [row["rank"] for row in stepstats.ranks(tmp_path)["ranks"]] == [0, 1, 2, 3]
