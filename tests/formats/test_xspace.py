"""The XSpace reader, on real files, on the profilers' own output, and on made-up timelines."""

import gzip
import os
import random
import subprocess
import sys

import polars as pl
import pytest
from helpers import SHARED, answer, expected, needs_shared

import stepstats
from stepstats.formats.source import Source
from stepstats.formats.xspace import read as xspace
from stepstats.messages import RunMetadata
from stepstats.messages._schema.xspace_pb2 import XSpace

TENSORFLOW = """
import sys, tensorflow as tf
w = tf.Variable(tf.ones((256, 256)))
@tf.function
def step(x):
    with tf.GradientTape() as tape:
        with tf.name_scope("layer1"):
            y = tf.nn.relu(x @ w)
        loss = tf.reduce_sum(y * y)
    w.assign_sub(1e-9 * tape.gradient(loss, w))
batches = iter(tf.data.Dataset.from_tensors(tf.ones((512, 256))).repeat().prefetch(1))
step(next(batches))
options = tf.profiler.experimental.ProfilerOptions(python_tracer_level=1)
with tf.profiler.experimental.Profile(sys.argv[1], options):
    for number in (5, 6, 7):
        with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
            step(next(batches))
            tf.tanh(w)
"""
JAX = """
import sys, jax, jax.numpy as jnp
def loss(w, x):
    with jax.named_scope("layer1"):
        x = jnp.tanh(x @ w)
    return jax.lax.scan(lambda c, _: (jnp.sin(c @ w), None), x, length=3)[0].sum()
step = jax.jit(lambda w, x: w - 0.1 * jax.grad(loss)(w, x))
w, x = jnp.ones((256, 256)), jnp.ones((512, 256))
step(w, x).block_until_ready()
with jax.profiler.trace(sys.argv[1]):
    for number in (5, 6, 7):
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            step(w, x).block_until_ready()
"""


def profiled(script, folder):
    environment = os.environ | {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_ENABLE_ONEDNN_OPTS": "0"}
    subprocess.run([sys.executable, "-c", script, folder], check=True, env=environment)
    return stepstats.load(next(folder.rglob("*.xplane.pb")))


def made_up(path, planes, **fields):
    """Save {plane: {line: [(name, start_ns, duration_ns, stats)]}}."""
    space = XSpace(**fields)
    for plane_name, lines in planes.items():
        plane = space.planes.add(name=plane_name)
        for line_name, events in lines.items():
            line = plane.lines.add(id=len(plane.lines), name=line_name, timestamp_ns=10**18)
            for name, start_ns, duration_ns, stats in events:
                key = len(plane.event_metadata)
                plane.event_metadata.add(key=key, value={"name": name})
                event = line.events.add(
                    metadata_id=key, offset_ps=1000 * start_ns, duration_ps=1000 * duration_ns
                )
                for stat, value in stats.items():
                    key = len(plane.stat_metadata)
                    plane.stat_metadata.add(key=key, value={"name": stat})
                    field = "str_value" if isinstance(value, str) else "int64_value"
                    event.stats.add(metadata_id=key, **{field: value})
    path.write_bytes(space.SerializeToString())
    return path


def totals(ops, column="duration_ns"):
    return dict(ops.group_by("op").agg(pl.col(column).sum()).rows())


@needs_shared
@pytest.mark.parametrize("name", expected("xspace/"))
@pytest.mark.exhaustive
def test_real_files_before_and_after_converting(name, tmp_path):
    stepstats.convert(SHARED / name, tmp_path / "converted", to="pb")
    for path in (SHARED / name, tmp_path / "converted"):
        devices = answer("summary", path)["devices"]
        busy_ns = sum(device["busy_ns"] for device in devices if device["kind"] != "cpu")
        assert busy_ns == pytest.approx(expected()[name]["accelerator_busy_ns"], rel=1e-6)
        for allocator in answer("memory", path)["allocators"]:
            assert allocator["peak_bytes"] == allocator["counter_peak_bytes"]


@needs_shared
def test_tensorflow_kernels_count_towards_their_ops():
    ops = stepstats.load(SHARED / "xspace/tf2-gpu-multiworker.xplane.pb").ops
    kernels = ops.filter(kind="kernel")
    launches = ops[kernels["parent"]]
    assert len(kernels) == 1330
    assert set(launches["kind"]) == {"launch"}
    assert launches["placement"].equals(kernels["device"])
    assert ops[launches["parent"]]["node"].equals(kernels["node"])


@pytest.mark.tensorflow
@pytest.mark.exhaustive
def test_tensorflow_on_a_cpu(tmp_path):
    trace = profiled(TENSORFLOW, tmp_path)
    assert trace.steps["step"].to_list() == [5, 6, 7]
    step = trace.select(step=6)
    ops = step.ops.filter(kind="op")
    products = ops.filter(op="MatMul").sort("start_ns").select("module", "phase")
    assert products.rows() == [("layer1", "forward"), ("layer1", "backward")]
    assert len(ops.filter(op="Tanh")) == 1
    assert ops.filter(op="IteratorGetNext")["phase"].to_list() == ["data"]
    assert not trace.ops["op"].str.contains(r"^\$|Executor").any()
    product = ops.filter(op="MatMul", phase="forward")["id"].item()
    # The allocator splits a free block only if half of it would be spare.
    assert 1 <= step.allocations.filter(op_id=product)["bytes"].max() / (512 * 256 * 4) < 2


@pytest.mark.jax
def test_jax_on_a_cpu(tmp_path):
    trace = profiled(JAX, tmp_path)
    assert trace.steps["step"].to_list() == [5, 6, 7]
    ops = trace.select(step=6).ops.filter(kind="op")
    assert set(ops.filter(module="layer1")["phase"]) == {"forward", "backward"}
    assert ops.sort("start_ns")["phase"][-1] == "optimizer"
    assert "while" not in ops["op"]
    assert "<string>:5" in ops["line"]
    assert not trace.ops["op"].str.starts_with("$").any()


def test_a_tpu_loop_is_not_counted_beside_its_body(tmp_path):
    product = {"hlo_category": "convolution", "flops": 7, "tf_op": "jit(f)/jvp(mlp)/dot_general:"}
    lines = {
        "XLA Modules": [("jit_f(1)", 0, 120, {})],
        "XLA Ops": [
            ("%while.1 = (f32[8]{0:T(128)}) while(%tuple)", 0, 100, {"flops": 14}),
            ("fusion.2", 10, 30, product),
            ("call.4", 50, 45, {}),
            ("fusion.2", 55, 40, product),
            ("all-reduce.3", 100, 20, {}),
        ],
    }
    planes = {"/device:TPU:0": lines, "/device:TPU:1": {}}
    ops = stepstats.load(made_up(tmp_path / "x", planes)).ops
    assert totals(ops) == {"while": 25, "call": 5, "convolution": 70, "all-reduce": 20}
    assert ops["flops"].sum() == 14
    assert set(ops.filter(op="convolution")["module"]) == {"mlp"}
    assert ops.filter(kind="collective")["phase"].to_list() == ["communication"]


def test_a_tpu_that_waits_for_offloaded_data_is_told_so(tmp_path):
    here, host = "f32[8]{0:T(128)}", "f32[8]{0:T(128)S(5)}"
    copies = [(here, host, 0, 5000), (host, here, 5000, 2000), (here, here, 7000, 1000)]
    done = [
        (f"%copy-done.{at} = {to} copy-done(({to}, {source}) %x)", at * 1000, length * 1000, {})
        for to, source, at, length in copies
    ]
    planes = {"/device:TPU:0": {"XLA Ops": [*done, ("fusion.2", 8 * 10**6, 10**6, {})]}}
    trace = stepstats.load(made_up(tmp_path / "x", planes))
    copied = trace.ops.filter(kind="copy")["op"].to_list()
    assert copied == ["copy-done HtoD", "copy-done DtoH", "copy-done"]
    first = stepstats.summary(trace)["findings"][0]
    assert first["kind"] == "copies" and "78%" in first["title"]


def test_work_belongs_to_the_step_that_launched_it(tmp_path):
    thread = [
        ("early:Fill", 0, 5, {}),
        ("epoch", 8, 300, {}),
        ("train", 10, 90, {"step_num": 3}),
        ("net/a:MatMul", 20, 30, {}),
        ("gemm", 25, 5, {"correlation_id": 1}),
        ("train", 100, 100, {"step_num": 4}),
        ("cuStreamSynchronize", 110, 60, {"correlation_id": 2}),
    ]
    stream = [
        ("gemm", 120, 40, {"correlation_id": 1}),
        ("Memset", 160, 3, {}),
        ("ncclDevKernel_AllReduce", 170, 9, {}),
        ("MemcpyD2H", 400, 7, {"memcpy_details": "kind_src:device size:64"}),
        ("glitch", 180, -1, {}),
    ]
    gpu = {"Stream #7(Compute)": stream, "Framework Ops": [("net/a:MatMul", 120, 40, {})]}
    planes = {"/host:CPU": {"python": thread}, "/device:GPU:2": gpu}
    trace = stepstats.load(made_up(tmp_path / "x", planes, warnings=["events were\nlost"]))
    assert trace.ops.sort("start_ns").select("op", "kind", "step", "module").rows() == [
        ("Fill", "op", 3, None),
        ("MatMul", "op", 3, "net"),
        ("KernelLaunch", "launch", 3, "net"),
        ("cuStreamSynchronize", "sync", 4, None),
        ("gemm", "kernel", 3, "net"),
        ("Memset", "memset", 4, None),
        ("ncclDevKernel_AllReduce", "collective", 4, None),
        ("MemcpyD2H", "copy", 4, None),
    ]
    assert trace.ops["moved_bytes"].sum() == 64
    assert trace.warnings == (
        "the profiler reported: events were lost",
        "set aside 1 event with impossible times",
    )


def test_each_accelerator_keeps_its_own_step_marks(tmp_path):
    def core(late_ns):
        starts = {"8": late_ns, "9": late_ns + 100}
        return {
            "Steps": [(name, start_ns, 100, {}) for name, start_ns in starts.items()],
            "XLA Ops": [(f"op{name}", start_ns + 60, 30, {}) for name, start_ns in starts.items()],
        }

    planes = {"/device:TPU:0": core(0), "/device:TPU:1": core(50)}
    planes["/device:TPU:0 SparseCore 1"] = {"Sparse Core Ops": [("op8", 5, 5, {})]}
    stepstats.convert(made_up(tmp_path / "x", planes), tmp_path / "converted", to="pb")
    for name in ("x", "converted"):
        ops = stepstats.load(tmp_path / name).ops
        assert set(ops.select("op", "step").rows()) == {("op8", 8), ("op9", 9)}
        assert set(ops["device"]) == {"TPU:0", "TPU:1", "TPU:0.SparseCore1"}


def test_repeated_step_numbers_and_several_hosts(tmp_path):
    folder = tmp_path / "plugins" / "profile" / "run"
    folder.mkdir(parents=True)
    thread = [("train", 10 * n, 9, {"step_num": n % 2}) for n in range(4)]
    thread += [("a:Add", 10 * n + 1, 2, {}) for n in range(4)]
    for host in "ab":
        made_up(folder / f"{host}.xplane.pb", {"/host:CPU": {"python": thread}})
    trace = stepstats.load(folder)
    assert trace.ops.select("rank", "step").rows() == [(r, s) for r in (0, 1) for s in range(4)]
    assert "step numbers repeat" in trace.warnings[0]


@pytest.mark.parametrize("name", ["backend_compile_and_load", "tf.function-graph_building"])
def test_a_step_that_compiles_is_left_out_of_the_means(tmp_path, name):
    thread = [("train", 0, 990, {"step_num": 0}), (name, 1, 900, {}), ("a:Add", 950, 2, {})]
    for step in (1, 2):
        start_ns = 990 + 10 * step
        thread += [("train", start_ns, 9, {"step_num": step}), ("a:Add", start_ns + 1, 2, {})]
    found = stepstats.summary(made_up(tmp_path / "profile", {"/host:CPU": {"python": thread}}))
    kinds = [(kind["kind"], kind["count"]) for kind in found["step_kinds"]]
    assert (kinds, found["time_ns"]) == ([("other", 2), ("compile", 1)], 4)


def test_damaged_empty_and_foreign_files_are_told_apart(tmp_path):
    path = tmp_path / "x"
    thread = [("a:Add", n, 1, {}) for n in range(50)]
    content = made_up(path, {"/host:CPU": {"python": thread}}).read_bytes()
    path.write_bytes(gzip.compress(content))
    assert len(stepstats.load(path).ops) == 50
    for length in random.Random(0).sample(range(20, len(content)), 10):
        path.write_bytes(content[:length])
        with pytest.raises(stepstats.StepstatsError, match="damaged"):
            stepstats.load(path)
    with pytest.raises(stepstats.StepstatsError, match="nothing recorded"):
        stepstats.load(made_up(path, {"/host:CPU": {}}))
    other = RunMetadata(step_stats={"dev_stats": [{"device": "/device:GPU:0"}]})
    path.write_bytes(other.SerializeToString())
    assert not xspace.recognises(Source(path))
