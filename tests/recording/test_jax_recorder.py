"""The JAX recorder, against the real runtime."""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import time
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers import ROOT, SHARED, needs_shared
from windows import record_one_window

import stepstats
from stepstats.capture.jax.observed import Planned, ProgramFacts
from stepstats.capture.window import Call
from stepstats.dialects.xla import flops as formulas
from stepstats.dialects.xla.hlo import Module
from stepstats.dialects.xla.scopes import jax_module
from stepstats.errors import RecordingWarning
from stepstats.formats.raw.jax import runs, timeline
from stepstats.formats.raw.jax.program import Program
from stepstats.formats.raw.read import build
from stepstats.formats.xspace import planes

jax = pytest.importorskip("jax")
from stepstats.capture.jax.window import JaxWindow  # noqa: E402

pytestmark = pytest.mark.jax

jnp = jax.numpy
model = runpy.run_path(str(ROOT / "benchmarks" / "jax_model.py"))
SIZES = {"layers": 2, "width": 64, "batch": 4, "length": 32, "words": 512}


def record(folder, function, *args, **kwargs):
    recorder = stepstats.Recorder(folder)
    result = recorder.run(function, *args, **kwargs)
    return result, stepstats.load(folder), recorder.run_metadata


def python(code, *args, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        capture_output=True,
        text=True,
        check=False,
        env={**os.environ, **environment},
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    step, inputs = jax.jit(model["train_step"]), model["make_inputs"](**SIZES)
    _, trace, message = record(tmp_path_factory.mktemp("jax"), step, *inputs)
    return trace, message, step.lower(*inputs).compile()


def test_op_time_joins_to_the_compiled_graph(transformer):
    trace, message, compiled = transformer
    (graphs,) = message.function_graphs
    names = [node.name for node in graphs.post_optimization_graph.node]
    assert set(names) <= set(re.findall(r"%(\S+) = ", compiled.as_text()))
    joined = trace.ops.filter(pl.col("node").is_in(names))
    assert joined["self_ns"].sum() >= 0.95 * trace.ops["self_ns"].sum() > 0
    before = Counter(node.op for node in graphs.pre_optimization_graph.node)
    assert (before["dot"], before["fusion"]) == (3 * (2 * 6 + 1), 0)
    for graph in (*message.partition_graphs, *(g for _, g in graphs.ListFields())):
        known = {node.name for node in graph.node}
        assert len(known) == len(graph.node)
        assert all(re.fullmatch(r"[A-Za-z0-9.][\w./-]*", name) for name in known)
        assert {i.lstrip("^").split(":")[0] for n in graph.node for i in n.input} <= known


def test_flops_by_module_phase_and_line(transformer):
    ops = transformer[0].ops
    assert ops["flops"].sum() == model["product_flops"](**SIZES)
    assert ops["flops"].is_null().equals(ops["moved_bytes"].is_null())
    mlp = ops.filter(module="layer1/mlp").drop_nulls("flops")
    # 128 tokens through 64 x 256 and 256 x 64.
    assert mlp.filter(phase="forward")["flops"].sum() == 2 * 2 * 128 * 64 * 256
    assert mlp.filter(phase="backward")["flops"].sum() == 4 * 2 * 128 * 64 * 256
    source, first = inspect.getsourcelines(model["block"])
    assert {line.rpartition("/")[2] for line in mlp["line"]} == {
        f"jax_model.py:{first + len(source) - 1}"
    }
    assert set(ops.filter(module="optimizer")["phase"]) == {"optimizer"}


def test_the_peak_has_the_temporaries(transformer):
    trace, _, compiled = transformer
    sizes = compiled.memory_analysis()
    total = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    (memory,) = stepstats.memory(trace)["allocators"]
    assert sizes.temp_size_in_bytes > total / 2
    assert memory["peak_bytes"] == memory["counter_peak_bytes"] == total
    assert memory["baseline_bytes"] == 4 * (512 * 64 + 2 * 12 * 64 * 64 + 4 * 32)
    assert "peak_bytes" in memory["inferred"]
    # The row for unused room makes up the total, so the named holders are checked by themselves.
    named = [h for h in memory["holders"] if h["node"] or h["category"]]
    assert sum(h["bytes"] for h in named) > 0.7 * total
    embed = next(h for h in named if h["label"] == "params['embed']")
    assert (embed["bytes"], embed["category"]) == (4 * 512 * 64, "parameter")


def test_producers_end_before_their_readers_start(transformer):
    ops, edges = transformer[0].ops, transformer[0].edges.drop_nulls("producer")
    assert len(edges) > len(ops) / 2
    ends = (ops["start_ns"] + ops["duration_ns"]).gather(edges["producer"])
    assert (ends <= ops["start_ns"].gather(edges["consumer"])).all()


def test_an_end_that_is_noted_late_gives_way_to_the_first_reader():
    rows = [(0, 0, 900), (1, 10, 20), (2, 100, 50), (3, 200, 10)]
    ops = pl.DataFrame(rows, ["id", "start_ns", "duration_ns"], orient="row")
    ops = ops.with_columns(kind=pl.lit("op"))
    edges = pl.DataFrame({"producer": [None, 0, 0, 2], "consumer": [0, 3, 2, 3]})
    sooner = timeline.ended_before_readers(ops, edges)
    assert sooner["duration_ns"].to_list() == [100, 20, 50, 10]
    assert timeline.ended_before_readers(sooner, edges) is None


def test_an_op_on_the_thread_pool_lasts_until_its_work_is_done(tmp_path):
    x = jnp.ones((1024, 1024))
    _, trace, _ = record(tmp_path, jax.jit(lambda a, b: jnp.sin(a.T @ b)), x, x)
    product, sine = trace.ops.sort("start_ns").tail(2).to_dicts()
    assert (product["op"], product["flops"]) == ("dot", 2 * 1024**3)
    assert product["moved_bytes"] == 3 * 4 * 1024**2
    assert json.loads(product["input_shapes"]) == [[1024, 1024]] * 2
    # No processor does 2 GFLOP in the time that it takes to hand the work out.
    assert product["duration_ns"] > (sine["start_ns"] - product["start_ns"]) / 2


def test_a_profile_that_stops_before_the_last_marker():
    x = jnp.ones((64, 64))
    compiled = jax.jit(lambda a, b: jnp.sin(a.T @ b)).lower(x, x).compile()
    module = compiled.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto()
    program = Program(ProgramFacts(("CPU:0",), Planned(0, 0, 0, 0)), "", module, b"", b"")
    dot, sine = (program.instructions.filter(op=op)["hlo_op"].item() for op in ("dot", "sine"))
    # The order of a real profile's events. The dot's marker would have come last.
    rows = [
        (1, "tf_XLAPjRtCpuClient/1", dot, 0, 2),
        (2, "tf_XLAEigen/2", "ThreadpoolListener::StartRegion", 90, 0),
        (2, "tf_XLAEigen/2", sine, 100, 15),
        (2, "tf_XLAEigen/2", f"end: {sine}", 114, 1),
    ]
    columns = ["line_id", "line", "name", "start_ns", "duration_ns"]
    events = pl.DataFrame(rows, columns, orient="row").with_columns(plane=pl.lit("/host:CPU"))
    stats = pl.DataFrame(
        {
            "event": [0, 0, 2, 2],
            "name": ["hlo_op", "hlo_module"] * 2,
            "text": [dot, program.module.proto.name, sine, program.module.proto.name],
        }
    ).with_columns(integer=None, number=None)
    own = pl.int_range(pl.len())
    spans = events.select("start_ns", "duration_ns", of_line=own, of_kind=own)
    lines, kinds = events.select("plane", "line", "line_id"), events.select("name")
    ops = runs.ops_of(planes.Planes(lines, kinds, spans, stats, stats.clear(), ()), on_cpu=True)
    assert ops["duration_ns"].to_list() == [100, 14]


@pytest.mark.parametrize("size", [2, 128], ids=["compiled as one op", "op by op"])
def test_a_loop_counts_once(tmp_path, size):
    def loop(x, w):
        return jax.lax.fori_loop(0, 5, lambda _, c: jnp.tanh(c @ w), x)

    _, trace, _ = record(tmp_path, jax.jit(loop), *[jnp.ones((size, size))] * 2)
    ops = trace.ops
    assert ops["flops"].sum() == 5 * 2 * size**3
    if size == 128:
        (outer,) = ops.filter(op="while").to_dicts()
        dots, tanhs = ops.filter(op="dot").sort("start_ns"), ops.filter(op="tanh").sort("start_ns")
        assert dots["parent"].to_list() == [outer["id"]] * 5
        assert outer["flops"] is None
        assert outer["self_ns"] <= outer["duration_ns"] - dots["duration_ns"].sum()
        pairs = set(trace.edges.select("producer", "consumer").rows())
        assert set(zip(dots["id"], tanhs["id"], strict=True)) <= pairs
        (memory,) = stepstats.memory(trace)["allocators"]
        assert memory["peak_bytes"] == memory["counter_peak_bytes"]


def test_residuals_of_a_scan_live_until_the_backward_loop_reads_them(tmp_path):
    def loss(weights, x):
        return jax.lax.scan(lambda c, w: (jnp.tanh(c @ w), None), x, weights)[0].sum()

    inputs = jnp.ones((8, 64, 64)), jnp.ones((256, 64))
    _, trace, _ = record(tmp_path, jax.jit(jax.grad(loss)), *inputs)
    backward = trace.ops.filter(op="while", phase="backward").row(0, named=True)
    stacked = trace.allocations.filter(bytes=4 * 8 * 256 * 64)
    assert 1 <= len(stacked) <= 3
    assert (stacked["alloc_ns"] < backward["start_ns"]).all()
    assert (stacked["free_ns"] > backward["start_ns"]).all()
    inside = trace.ops.filter(parent=backward["id"]).drop_nulls("flops")
    reads = trace.edges.filter(pl.col("consumer").is_in(inside["id"].implode()))
    assert len(reads.drop_nulls("producer")) == 2 * len(inside) == 2 * 2 * 8


def test_a_reshaped_value_keeps_its_producer_and_buffer(tmp_path):
    function = jax.jit(lambda x, y, w: (x @ y).reshape(32, 128) @ w)
    _, trace, message = record(tmp_path, function, *[jnp.ones((64, 64))] * 2, jnp.ones((128, 16)))
    first, second = trace.ops.sort("start_ns").to_dicts()
    (edge,) = trace.edges.filter(producer=first["id"], consumer=second["id"]).to_dicts()
    buffer = trace.allocations.row(edge["allocation"], named=True)
    assert (buffer["bytes"], buffer["op_id"]) == (4 * 64 * 64, first["id"])
    assert buffer["free_ns"] == second["start_ns"] + second["duration_ns"]
    assert [len(node.input_info) for node in message.cost_graph.node] == [0, 2, 2]


def test_nested_loops_on_the_thread_pool_stay_in_order(tmp_path):
    def loops(x, w):
        def inner(_, c):
            return jax.lax.fori_loop(0, 3, lambda _, c: jnp.sin(c.T @ w), c) * 2

        return jnp.sort(jax.lax.fori_loop(0, 2, inner, x))

    _, trace, _ = record(tmp_path, jax.jit(loops), *[jnp.ones((384, 384))] * 2)
    ops = trace.ops.with_columns(end=pl.col("start_ns") + pl.col("duration_ns"))
    assert ops["flops"].sum() == 6 * 2 * 384**3
    assert (ops["end"] <= ops["end"].gather(ops["parent"])).all()
    assert ops.filter(op="while")["end"].max() <= ops.filter(op="sort")["start_ns"].item()
    edges = trace.edges.drop_nulls("producer")
    assert (ops["end"].gather(edges["producer"]) <= ops["start_ns"].gather(edges["consumer"])).all()


def test_only_the_branch_taken_counts(tmp_path):
    branch = jax.jit(lambda p, x: jax.lax.cond(p, lambda: x @ x, lambda: x + 1))
    x = jnp.ones((64, 64))
    assert record(tmp_path / "a", branch, True, x)[1].ops["flops"].sum() == 2 * 64**3
    assert record(tmp_path / "b", branch, False, x)[1].ops["flops"].is_null().all()


@pytest.mark.parametrize(
    ("stride", "padding", "groups", "side"),
    [(1, "VALID", 1, 14), (2, "SAME", 1, 8), (1, "SAME", 2, 16)],
)
def test_a_convolution_and_both_gradients(tmp_path, stride, padding, groups, side):
    def loss(image, kernel):
        out = jax.lax.conv_general_dilated(
            image, kernel, (stride, stride), padding, feature_group_count=groups
        )
        return (out**2).sum()

    image, kernel = jnp.ones((2, 4, 16, 16)), jnp.ones((8, 4 // groups, 3, 3))
    _, trace, _ = record(tmp_path, jax.jit(jax.grad(loss, (0, 1))), image, kernel)
    forward = 2 * (2 * 8 * side * side) * (4 // groups * 3 * 3)
    # On a CPU, XLA computes a grouped kernel's gradient as a dense one.
    assert sorted(trace.ops["flops"].drop_nulls()) == [forward, forward, groups * forward]


GEMM = '{"gemm_backend_config":{"dot_dimension_numbers":{"lhs_contracting_dimensions":["0"]}}}'
CONV = "window={size=3x3}, dim_labels=b01f_o01i->b01f"


@pytest.mark.parametrize(
    ("target", "shapes", "extra", "flops"),
    [
        ("__cublas$gemm", ("7,3", "7,5", "3,5"), f"backend_config={GEMM}", 2 * 3 * 5 * 7),
        ("__onednn$matmul", ("3,7", "7,5", "3,5"), "backend_config={}", 2 * 3 * 5 * 7),
        ("__cudnn$convForward", ("2,6,6,5", "7,3,3,5", "2,4,4,7"), CONV, 2 * 224 * 45),
        ("__cudnn$convBackwardInput", ("2,4,4,7", "7,3,3,5", "2,6,6,5"), CONV, 2 * 224 * 45),
        ("__cudnn$convBackwardFilter", ("2,6,6,5", "2,4,4,7", "7,3,3,5"), CONV, 2 * 224 * 45),
    ],
)
def test_library_calls(target, shapes, extra, flops):
    hlo_module_from_text = pytest.importorskip("jaxlib._hlo").hlo_module_from_text

    text = f"""HloModule m
    ENTRY e {{
      a = f32[{shapes[0]}] parameter(0)
      b = f32[{shapes[1]}] parameter(1)
      ROOT c = (f32[{shapes[2]}], u8[64]) custom-call(a, b), custom_call_target="{target}", {extra}
    }}"""
    module = Module(hlo_module_from_text(text).as_serialized_hlo_module_proto())
    assert formulas.count(module, module.entry.instructions[-1]) == flops


def test_static_donated_and_keyword_arguments_run_once(tmp_path):
    traced, ran = [], []

    def step(state, power, *, scale):
        traced.append(power)
        time.sleep(0.5)
        jax.debug.callback(lambda: ran.append(1))
        return {"w": state["w"] ** power * scale}

    state = {"w": jnp.full((256, 256), 2.0)}
    jitted = jax.jit(step, static_argnums=1, donate_argnums=0)
    result, trace, _ = record(tmp_path, jitted, state, 3, scale=0.5)
    assert (traced, ran, float(result["w"][0, 0])) == ([3], [1], 4.0)
    assert state["w"].is_deleted()
    # Tracing slept for longer than this.
    assert (trace.steps["end_ns"] - trace.steps["start_ns"]).item() < 0.5e9
    (memory,) = stepstats.memory(trace)["allocators"]
    assert memory["peak_bytes"] == memory["counter_peak_bytes"] == pytest.approx(4 * 256**2, 0.01)


def test_a_compiled_function(tmp_path):
    x = jnp.ones((32, 32))
    result, trace, message = record(tmp_path, jax.jit(jnp.matmul).lower(x, x).compile(), x, x)
    assert (float(result[0, 0]), trace.ops["flops"].sum()) == (32, 2 * 32**3)
    assert trace.tensors.select("dtype", "shape", "bytes").rows() == [("float32", [32, 32], 4096)]
    assert not message.function_graphs[0].HasField("pre_optimization_graph")


def test_a_function_that_does_no_work(tmp_path):
    result, trace, _ = record(tmp_path, jax.jit(lambda x: x, donate_argnums=0), jnp.ones(4))
    assert result.tolist() == [1] * 4
    assert "the call ran no ops" in trace.warnings


def test_scopes_under_a_checkpoint_and_an_unnamed_update(tmp_path):
    def loss(w, x):
        with jax.named_scope("net"), jax.named_scope("body"):
            return jax.checkpoint(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w))(w).sum()

    def step(w, x):
        return jnp.sort(w - jax.grad(loss)(w, x))

    _, trace, _ = record(tmp_path, jax.jit(step), *[jnp.ones((64, 64))] * 2)
    assert set(trace.ops.drop_nulls("flops")["module"]) == {"net/body"}
    assert trace.ops.filter(op="sort")["phase"].to_list() == ["optimizer"]


def test_random_numbers_belong_to_the_scope_that_draws_them():
    inside = "jit(_threefry_split)/step/xor"
    assert jax_module(f"jit(step)/{inside}") is None
    assert jax_module(f"jit(step)/jvp(dropout)/{inside}") == "dropout"


def test_raw_files_hold_no_values_and_several_steps_share_a_window(tmp_path):
    secret = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    function = jax.jit(lambda x: jnp.sin(x @ secret))
    calls = [Call(function, [jnp.ones((rows, 32))], {}) for rows in (8, 8, 24, 8)]
    window = record_one_window(tmp_path, JaxWindow, calls)
    assert not [
        file for file in window.folder.iterdir() if secret[0].tobytes() in file.read_bytes()
    ]
    compiled = function.lower(*calls[0].args).compile().runtime_executable()
    assert secret[0].tobytes() in compiled.hlo_modules()[0].as_serialized_hlo_module_proto()
    traces = [built.trace for built in build(window)]
    assert [t.ops["flops"].sum() for t in traces] == [2 * rows * 32 * 32 for rows in (8, 24, 8)]
    for trace, step in zip(traces, window.steps, strict=True):
        assert trace.ops["start_ns"].is_between(step.start_ns, step.end_ns).all()


def test_no_argument_is_kept_alive():
    recorder, x = stepstats.Recorder(), jnp.ones(8)
    reference = weakref.ref(x)
    recorder.run(jax.jit(jnp.negative), x)
    del x
    assert reference() is None


def test_without_a_buffer_assignment_there_are_still_ops(tmp_path, monkeypatch):
    real = jax.stages.Compiled.memory_analysis

    def totals_only(compiled):
        sizes = real(compiled)
        return SimpleNamespace(**{n: getattr(sizes, n) for n in dir(sizes) if "size_in" in n})

    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", totals_only)
    _, trace, _ = record(tmp_path, jax.jit(jnp.matmul), *[jnp.ones((32, 32))] * 2)
    assert trace.ops["flops"].sum() == 2 * 32**3
    assert trace.allocations.is_empty()
    assert "no edges or lifetimes" in trace.warnings[0]


def test_a_profile_with_no_ops_is_not_taken_for_an_idle_step(monkeypatch):
    def deaf():
        options = jax.profiler.ProfileOptions()
        options.host_tracer_level = options.python_tracer_level = 0
        return sys.modules["jaxlib._profiler"].ProfilerSession(options)

    monkeypatch.setattr("stepstats.capture.jax.internals.start_profiler", deaf)
    recorder = stepstats.Recorder()
    with pytest.warns(RecordingWarning, match="saw none of the program's ops"):
        assert recorder.run(jax.jit(jnp.negative), jnp.ones(3)).tolist() == [-1] * 3
    assert recorder.run_metadata is None


def test_the_users_error_goes_on():
    with pytest.warns(RecordingWarning), pytest.raises(TypeError, match="contracting"):
        stepstats.Recorder().run(jax.jit(jnp.matmul), jnp.ones((2, 3)), jnp.ones((2, 3)))


def test_inside_another_profile(tmp_path):
    recorder, x = stepstats.Recorder(), jnp.ones(3)
    with jax.profiler.trace(tmp_path), pytest.warns(RecordingWarning, match="Another profil"):
        assert recorder.run(jax.jit(jnp.negative), x).tolist() == [-1] * 3
    assert recorder.run_metadata is None


SHARDED = """
import sys, jax, stepstats
mesh = jax.sharding.Mesh(jax.devices(), ("data",))
rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
x = jax.device_put(jax.numpy.ones((128, 64)), rows)
stepstats.Recorder(sys.argv[1]).run(jax.jit(lambda x: x.T @ x), x)
"""


def test_two_devices(tmp_path):
    python(SHARDED, tmp_path, JAX_NUM_CPU_DEVICES="2")
    trace = stepstats.load(tmp_path)
    flops = trace.ops.group_by("device").agg(pl.col("flops").sum()).sort("device").rows()
    assert flops == [("CPU:0", 2 * 64**3), ("CPU:1", 2 * 64**3)]
    assert len(trace.ops.filter(phase="communication")) == 2
    assert trace.collectives["call"].to_list() == ["all_reduce"] * 2
    product = trace.ops.drop_nulls("flops")["id"][0]
    assert (
        trace.inputs.filter(op_id=product)["dtype", "shape"].rows() == [("float32", [64, 64])] * 2
    )
    assert [a["baseline_bytes"] for a in stepstats.memory(trace)["allocators"]] == [4 * 64**2] * 2


TOO_LARGE = """
import resource, sys, jax, jax.numpy as jnp, stepstats

def step(params, x):
    with jax.named_scope("scores"):
        scores = jnp.sort(x @ params.T)
    return params * scores[0, 0]

kept, params, x = jnp.ones((512, 1024)), jnp.ones((32768, 16)), jnp.ones((32768, 16))
recorder = stepstats.Recorder(sys.argv[1], skip=int(sys.argv[2]))
step = jax.jit(step, donate_argnums=0)
print(step.lower(params, x).compile().memory_analysis().temp_size_in_bytes)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30), resource.RLIM_INFINITY))
try:
    recorder.run(step, params, x)
except jax.errors.JaxRuntimeError as error:
    print(*error.__notes__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("skip", [0, 3], ids=["recorded", "warm-up"])
def test_out_of_memory(tmp_path, skip):
    temporaries, _, note = python(TOO_LARGE, tmp_path, skip).partition("\n")
    assert "Current usage from device" in note
    assert re.search(r"planned: 4.00 GiB .*float32\[32768, 32768\].*scores, <string>:6", note)
    trace = stepstats.load(tmp_path)
    assert trace.failures["requested_bytes"].to_list() == [int(temporaries)]
    assert dict(trace.allocations.select("label", "bytes").rows()) == {
        "params": 2 << 20,
        "x": 2 << 20,
        "float32[512, 1024], not an argument": 2 << 20,
    }


@needs_shared
@pytest.mark.parametrize("name", ["jax08-mi300-conv", "tpu-inference"])
def test_planes_agree_with_jaxs_own_reader(name):
    payload = (SHARED / "xspace" / f"{name}.xplane.pb").read_bytes()
    theirs = [
        (plane.name, event.duration_ns, dict(event.stats).get("hlo_op"))
        for plane in jax.profiler.ProfileData.from_serialized_xspace(payload).planes
        for line in plane.lines
        for event in line.events
    ]
    ours = planes.decode(payload).with_stats("hlo_op")
    assert ours["plane"].to_list() == [plane for plane, _, _ in theirs]
    assert ours["duration_ns"].to_list() == pytest.approx([ns for _, ns, _ in theirs], abs=1)
    assert ours["hlo_op"].to_list() == [op for _, _, op in theirs]


@needs_shared
def test_a_gpus_kernels_go_to_the_call_that_launched_them():
    profile = planes.decode((SHARED / "xspace" / "jax08-mi300-conv.xplane.pb").read_bytes())
    ops = runs.ops_of(profile, on_cpu=False).drop_nulls("issued_ns")
    last = ops.row(-1, named=True)
    # A second call begins after the last launch, and before that kernel does.
    assert last["issued_ns"] + 1 < last["start_ns"]
    starts_ns = {0: 0, 1: ops["issued_ns"].max() + 1}
    calls = [runs.Dispatch(n, n, at, last["hlo_module"], None) for n, at in starts_ns.items()]
    assert runs.placed(ops, calls, starts_ns)["call", "step"].row(-1) == (0, 0)
