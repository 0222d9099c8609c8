"""Reading and converting TensorFlow's RunMetadata."""

import gzip
import json
import random
from collections.abc import MutableSequence

import pytest
from google.protobuf import json_format, text_format
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.internal.encoder import _VarintBytes
from helpers import SHARED, expected, needs_shared

import stepstats
from stepstats.formats.runmetadata import records as decoder
from stepstats.messages import AttrValue, RunMetadata

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
GPU = "/job:localhost/replica:0/task:0/device:GPU:0"
EPOCH_MICROS = 1_700_000_000_000_000
ENCODINGS = ["pb", "pbtxt", "json", "delimited"]


def record(name, start, micros, call=None, **fields):
    return dict(
        node_name=name,
        all_start_micros=EPOCH_MICROS + start,
        op_end_rel_micros=micros,
        all_end_rel_micros=micros,
        timeline_label=f"{name} = {call}" if call else "",
        **fields,
    )


def metadata(devices, **fields):
    entries = [{"device": name, "node_stats": records} for name, records in devices.items()]
    return RunMetadata(step_stats={"dev_stats": entries}, **fields)


def sample(micros=30):
    records = [record("dense/MatMul", 0, micros, "MatMul(x, w)")]
    return metadata({CPU: [*records, record("é/Relu", 900, 5, "Relu(dense/MatMul)")]})


def encoded(message, encoding):
    """As protobuf itself writes it."""
    if encoding == "pbtxt":
        return text_format.MessageToString(message, as_utf8=True).encode()
    if encoding == "json":
        return json_format.MessageToJson(message).encode()
    if encoding == "pb":
        return message.SerializeToString()
    return _VarintBytes(message.ByteSize()) + message.SerializeToString()


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
        return stepstats.load(path)

    return load


def timings(trace):
    return trace.ops.select("node", "op", "duration_ns").rows()


SAMPLE_TIMINGS = [("dense/MatMul", "MatMul", 30_000), ("é/Relu", "Relu", 5_000)]


def random_scalar(field, rng):
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    if field.type == Field.TYPE_BYTES:
        return rng.randbytes(rng.randint(1, 6))
    if field.type == Field.TYPE_STRING:
        return "".join(rng.choices('ab/:_ "\\\n{é猫', k=rng.randint(1, 8)))
    return {
        Field.CPPTYPE_BOOL: True,
        Field.CPPTYPE_INT32: rng.randint(-(2**31), 2**31 - 1),
        Field.CPPTYPE_INT64: rng.randint(-(2**63), 2**63 - 1),
        Field.CPPTYPE_UINT32: rng.getrandbits(32),
        Field.CPPTYPE_UINT64: rng.getrandbits(64),
        Field.CPPTYPE_FLOAT: rng.choice([rng.uniform(-1e6, 1e6), float("inf")]),
        Field.CPPTYPE_DOUBLE: rng.uniform(-1, 1) * 10 ** rng.randint(-200, 200),
    }[field.cpp_type]


def fill(message, rng, filled):
    """Set every field. The schema is recursive, so a message field is soon left alone."""
    message.SetInParent()
    fields = list(message.DESCRIPTOR.fields)
    rng.shuffle(fields)  # The last member of a oneof wins.
    for field in fields:
        inner = field.message_type
        if inner and filled.count(field.full_name) >= 2:
            continue
        if field.containing_oneof and message.WhichOneof(field.containing_oneof.name):
            continue
        filled.append(field.full_name)
        value = getattr(message, field.name)
        if inner and inner.GetOptions().map_entry:
            key, item = inner.fields
            filled += [key.full_name, item.full_name]
            if item.message_type:
                fill(value[random_scalar(key, rng)], rng, filled)
            else:
                value[random_scalar(key, rng)] = random_scalar(item, rng)
        elif inner:
            for child in (
                [value.add(), value.add()] if isinstance(value, MutableSequence) else [value]
            ):
                fill(child, rng, filled)
        elif isinstance(value, MutableSequence):
            value.extend(random_scalar(field, rng) for _ in range(2))
        else:
            setattr(message, field.name, random_scalar(field, rng))


def all_fields(descriptor, found):
    for field in descriptor.fields:
        if field.full_name not in found:
            found.add(field.full_name)
            if field.message_type:
                all_fields(field.message_type, found)
    return found


def test_convert_keeps_every_field(tmp_path):
    covered = set()
    for seed in range(12):
        rng, message, filled = random.Random(seed), RunMetadata(), []
        fill(message, rng, filled)
        covered.update(filled)
        # A binary file is recognised by its first device's name.
        message.step_stats.dev_stats[0].device = CPU
        path = tmp_path / f"{seed}"
        path.write_bytes(message.SerializeToString())
        for hop, encoding in enumerate([*rng.sample(ENCODINGS, 4), "pb"]):
            source, path = path, tmp_path / f"{seed}-{hop}"
            stepstats.convert(source, path, to=encoding)
        assert RunMetadata.FromString(path.read_bytes()) == message, seed
    assert covered == all_fields(RunMetadata.DESCRIPTOR, set())


def test_convert_writes_what_protobuf_reads(tmp_path):
    (tmp_path / "in").write_bytes(sample().SerializeToString())
    written = {}
    for encoding in ENCODINGS:
        stepstats.convert(tmp_path / "in", tmp_path / encoding, to=encoding)
        written[encoding] = (tmp_path / encoding).read_bytes()
    assert text_format.Parse(written["pbtxt"], RunMetadata()) == sample()
    assert json_format.Parse(written["json"], RunMetadata()) == sample()
    assert written["delimited"] == encoded(sample(), "delimited")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("bare", [False, True], ids=["whole", "bare"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzipped"])
def test_loads_each_encoding(load, encoding, bare, pack):
    message = sample().step_stats if bare else sample()
    assert timings(load(pack(encoded(message, encoding)))) == SAMPLE_TIMINGS


@pytest.mark.parametrize("bare", [False, True], ids=["whole", "bare"])
def test_a_length_is_never_taken_for_a_tag(tmp_path, bare):
    for padding in range(140):
        message = metadata({CPU: [{"node_name": "n" * (1 + padding)}]})
        for encoding in ("pb", "delimited"):
            (tmp_path / "in").write_bytes(
                encoded(message.step_stats if bare else message, encoding)
            )
            stepstats.convert(tmp_path / "in", tmp_path / "out", to="pb", overwrite=True)
            assert (tmp_path / "out").read_bytes() == message.SerializeToString()


@pytest.mark.parametrize("encoding", ["pbtxt", "json"])
def test_loads_text_saved_on_windows(load, encoding):
    content = b"\xef\xbb\xbf" + encoded(sample(), encoding).replace(b"\n", b"\r\n")
    assert timings(load(content)) == SAMPLE_TIMINGS


def test_loads_json_dumped_twice(load):
    assert timings(load(json.dumps(encoded(sample(), "json").decode()).encode())) == SAMPLE_TIMINGS


def test_a_removed_field_is_a_warning(load):
    text = encoded(sample(), "pbtxt").replace(b"node_name", b"retired: 4 node_name")
    trace = load(text)
    assert timings(trace) == SAMPLE_TIMINGS
    assert "retired" in trace.warnings[0]


def first_ops(trace):
    return trace.ops.filter(op="MatMul").select("step", "duration_ns").rows()


def test_a_stream_has_a_step_per_message(load):
    trace = load(b"".join(encoded(sample(micros), "delimited") for micros in (1, 2, 3)))
    assert first_ops(trace) == [(0, 1000), (1, 2000), (2, 3000)]


def test_a_folder_is_numbered_in_natural_order_and_survives_a_bad_file(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    for number, encoding in ((9, "pb"), (10, "json"), (100, "pbtxt")):
        (folder / f"run-{number}").write_bytes(encoded(sample(number), encoding))
    (folder / "run-11").write_bytes(encoded(sample(), "pb")[:-9])
    (folder / "notes.txt").write_text("batch size 32")
    (folder / ".run-12.partial").write_bytes(encoded(sample(), "pb"))
    trace = stepstats.load(folder)
    assert first_ops(trace) == [(0, 9_000), (1, 10_000), (2, 100_000)]
    [warning] = trace.warnings
    assert "run-11" in warning and "damaged" in warning
    assert first_ops(stepstats.load(folder, step=1)) == [(1, 10_000)]
    stepstats.convert(folder, tmp_path / "one", to="pb", step=1)
    assert RunMetadata.FromString((tmp_path / "one").read_bytes()) == sample(10)


KERNELS = [record("conv:Conv2D", 20, 100), record("conv:Conv2D", 130, 40)]
MANGLED = [{**kernel, "node_name": ""} for kernel in KERNELS]
COPY = [record("MEMCPYHtoD", 200, 7)]
NAMED_GPU = "/gpu:0 (Quadro P5000)/context#0"
SPELLINGS = {
    "streams and their copies": {
        "/device:GPU:0/stream:12": KERNELS,
        "/device:GPU:0/stream:all": KERNELS + COPY,
        "/device:GPU:0/stream:13<MemcpyH2D>": COPY,
        "/device:GPU:0/memcpy": COPY,
    },
    "lower case": {"/gpu:0/stream:12": KERNELS + COPY, "/gpu:0/memcpy": COPY},
    "mangled copies": {
        "/gpu:0/stream:all": MANGLED,
        "/gpu:0/stream:12": KERNELS,
        "/gpu:0/memcpy": COPY,
    },
    "only stream:all": {"/device:GPU:0/stream:all": KERNELS + COPY},
    "waits and unclassified events": {
        "/device:GPU:0/stream:12": KERNELS + COPY,
        "/device:GPU:0/sync": [record("sync", 0, 500)],
        "/device:GPU:0/stream:": [record("unknown", 300, 50)],
    },
    "ids in names": {
        "/device:GPU:0/stream:12": [
            {**kernel, "node_name": "conv:Conv2D#id=4,device=/job:localhost#"} for kernel in KERNELS
        ],
        "/device:GPU:0/memcpy": COPY,
    },
    "host lane": {
        "/device:GPU:0/stream:12": KERNELS + COPY,
        "/host:CPU": [record("conv:Conv2D", 1, 8, thread_id=5)],
    },
    **{
        f"contexts, {way}": {
            f"{NAMED_GPU}/stream#1:Kernel": KERNELS,
            f"{NAMED_GPU}/stream#2:Memcpy{way}": COPY,
        }
        for way in ("HtoD", "DtoH", "DtoD")
    },
}


@pytest.mark.parametrize("lanes", SPELLINGS.values(), ids=SPELLINGS)
def test_gpu_work_is_counted_once(load, lanes):
    trace = load(metadata({GPU: [record("conv", 0, 10, "Conv2D(x)")], **lanes}))
    busy = {device["name"]: device["busy_ns"] for device in stepstats.summary(trace)["devices"]}
    assert busy == {"GPU:0": 147_000, "CPU:0": 10_000}
    top = stepstats.top(trace, by="node")
    assert top["total"]["device_ns"] == 147_000
    conv = top["rows"][0]
    assert [conv[key] for key in ("name", "count", "self_ns", "device_ns")] == [
        "conv",
        1,
        10_000,
        140_000,
    ]
    assert len(trace.ops.filter(kind="copy")) == 1


def test_a_second_gpu_without_stream_all_is_counted(load):
    lanes = ["/gpu:0/stream:all", "/gpu:0/stream:1", "/gpu:1/stream:1"]
    devices = stepstats.summary(load(metadata(dict.fromkeys(lanes, KERNELS))))["devices"]
    assert [(d["name"], d["busy_ns"]) for d in devices] == [("GPU:0", 140_000), ("GPU:1", 140_000)]


def test_a_call_and_its_body_are_not_counted_twice(load):
    records = [
        record("MatMul", 10, 60, "MatMul(x)"),
        record("call", 0, 100, "StatefulPartitionedCall(x)"),
        record("Relu", 75, 20, "Relu(MatMul)"),
    ]
    top = stepstats.top(load(metadata({CPU: records})), by="node")
    times = {row["name"]: (row["self_ns"], row["total_ns"]) for row in top["rows"]}
    assert times["call"] == (20_000, 100_000)
    assert top["total"]["self_ns"] == 100_000


@pytest.mark.parametrize("batch_bytes", [1, 60, 700])
def test_records_are_never_cut_where_a_label_only_looks_like_one(load, monkeypatch, batch_bytes):
    lookalike = "\x12\x05\n\x03abc"
    nodes = [record(f"n{i}", 10 * i, 5, f"Add({lookalike * (i % 4)})") for i in range(40)]
    monkeypatch.setattr(decoder, "BATCH_BYTES", batch_bytes)
    ops = load(metadata({CPU: nodes})).ops
    assert ops.select("node", "op").rows() == [(f"n{i}", "Add") for i in range(40)]


def named_edges(trace):
    nodes = trace.ops["node"]
    rows = trace.edges.select("producer", "slot", "consumer", "control").rows()
    return [(nodes[source], slot, nodes[target], control) for source, slot, target, control in rows]


def test_edges_pass_through_send_and_recv(load):
    attr = {"tensor_name": AttrValue(s=b"edge_5_split")}
    graphs = [
        {"node": [{"name": "split/_0", "op": "_Send", "input": ["split:1"], "attr": attr}]},
        {"node": [{"name": "split/_1", "op": "_Recv", "attr": attr}]},
    ]
    devices = {
        CPU: [record("split", 0, 5, "Split()"), record("init", 0, 1, "NoOp()")],
        CPU.replace("CPU:0", "CPU:1"): [record("neg", 9, 5, "Neg(split/_1, ^init)")],
    }
    trace = load(metadata(devices, partition_graphs=graphs))
    assert named_edges(trace) == [("split", 1, "neg", False), ("init", None, "neg", True)]


def test_edges_in_a_loop_stay_in_their_iteration(load):
    records = [
        record(name, 100 * turn + start, 5, call)
        for turn in range(3)
        for name, start, call in (("a", 0, "Exp()"), ("b", 10, "Log(a)"))
    ]
    edges = load(metadata({CPU: records})).edges
    assert edges.select("producer", "consumer").rows() == [(0, 1), (2, 3), (4, 5)]


@needs_shared
@pytest.mark.parametrize("name", expected("runmetadata/"))
def test_real_files(name):
    right, trace = expected()[name], stepstats.load(SHARED / name)
    devices = stepstats.summary(trace)["devices"]
    assert sum(d["busy_ns"] for d in devices if d["kind"] != "cpu") == right["accelerator_busy_ns"]
    allocators = stepstats.memory(trace)["allocators"]
    for allocator in allocators:
        assert sum(holder["bytes"] for holder in allocator["holders"]) == allocator["peak_bytes"]
    if "growth_bytes" in right:
        least, most = right["growth_bytes"]
        assert (
            least <= max(a["peak_bytes"] - (a["baseline_bytes"] or 0) for a in allocators) <= most
        )
    else:
        assert all("peak_bytes" in allocator["inferred"] for allocator in allocators)


@needs_shared
def test_kernel_time_of_a_real_gpu_file():
    rows = stepstats.top(stepstats.load(SHARED / "runmetadata/tfprof-2017b.pb"), by="node")["rows"]
    times = {row["name"]: row["device_ns"] for row in rows}
    assert (times["Conv2D"], times["Conv2D_1"]) == (226_000, 178_000)
