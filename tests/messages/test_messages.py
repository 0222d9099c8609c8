"""The message classes, against TensorFlow's own."""

import copy
import pickle
import subprocess
import sys

import pytest
from google.protobuf import descriptor_pb2
from helpers import ROOT, needs

from stepstats import messages


def reachable(root):
    """Every message and enum that `root` leads to, by full name."""
    found, pending = {}, [root]
    while pending:
        descriptor = pending.pop()
        if descriptor is not None and descriptor.full_name not in found:
            found[descriptor.full_name] = descriptor
            for field in getattr(descriptor, "fields", ()):
                pending += [field.message_type, field.enum_type]
    return found


def described(descriptor):
    if not hasattr(descriptor, "fields"):
        return {value.name: value.number for value in descriptor.values}
    return {
        field.name: {
            "number": field.number,
            "json_name": field.json_name,
            "type": field.type,
            "target": getattr(field.message_type or field.enum_type, "full_name", None),
            "repeated": field.is_repeated,
            "presence": field.has_presence,
            "default": field.default_value,
            "oneof": getattr(field.containing_oneof, "name", None),
            "packed": field.is_packed,
            "map": bool(field.message_type and field.message_type.GetOptions().map_entry),
        }
        for field in descriptor.fields
    }


@pytest.mark.tensorflow
def test_every_field_and_enum_value_is_tensorflows():
    from tensorflow.core.protobuf import config_pb2

    ours, theirs = (
        reachable(module.RunMetadata.DESCRIPTOR) | reachable(module.RunOptions.DESCRIPTOR)
        for module in (messages, config_pb2)
    )
    assert {"tensorflow.AllocationRecord", "tensorflow.OpDef", "tensorflow.DataType"} < set(theirs)
    assert set(ours) == set(theirs)
    for name, descriptor in theirs.items():
        assert described(ours[name]) == described(descriptor), name


def test_every_top_level_type_is_exported():
    roots = (messages.RunMetadata, messages.RunOptions)
    types = [one for root in roots for one in reachable(root.DESCRIPTOR).values()]
    top_level = {descriptor.name for descriptor in types if descriptor.containing_type is None}
    assert top_level | {"ExecutorOpts", *messages.DataType.keys()} == set(messages.__all__)


def test_run_options_and_the_names_of_data_types():
    from stepstats.messages import DT_BFLOAT16, DT_FLOAT, DT_INT64_REF, RunOptions

    assert (DT_FLOAT, DT_BFLOAT16, DT_INT64_REF) == (1, 14, 109)
    options = RunOptions(trace_level=RunOptions.FULL_TRACE, output_partition_graphs=True)
    assert options.SerializeToString() == b"\x08\x03\x28\x01"


OURS = "from stepstats.messages import RunMetadata"
THEIRS = "import tensorflow as tf"
EXCHANGE = """
ours = RunMetadata(step_stats={"dev_stats": [{"device": "cpu"}]})
print(tf.compat.v1.RunMetadata.FromString(ours.SerializeToString()).step_stats.dev_stats[0].device)
"""


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    "imports",
    [(OURS, THEIRS), pytest.param((THEIRS, OURS), marks=pytest.mark.exhaustive)],
    ids=["before", "after"],
)
@pytest.mark.tensorflow
def test_imports_beside_tensorflow(imports):
    assert python("\n".join([*imports, EXCHANGE])) == "cpu"


def test_imports_no_framework():
    assert (
        python(f"{OURS}\nimport sys\nprint({{'tensorflow', 'torch'}} & set(sys.modules))")
        == "set()"
    )


@needs("grpc_tools")
def test_generated_modules_and_stubs_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/generate_messages.py", tmp_path], check=True)

    def generated(root):
        files = (root / "stepstats/messages/_schema").glob("*_pb2.py*")
        return {path.name: path.read_text() for path in files}

    fresh = generated(tmp_path)
    assert {"step_stats_pb2.py", "step_stats_pb2.pyi"} < set(fresh)
    assert generated(ROOT / "src") == fresh, "run `make messages`"


@pytest.mark.parametrize(
    ("switch", "wire"),
    [
        ("record_costs", b"\x08\x01"),
        ("record_timeline", b"\x18\x01"),
        ("record_partition_graphs", b"\x20\x01"),
        ("report_tensor_allocations_upon_oom", b"\x28\x01"),
    ],
)
def test_executor_opts_on_the_wire(switch, wire):
    assert messages.ExecutorOpts(**{switch: True}).SerializeToString() == wire
    field = messages.ExecutorOpts.DESCRIPTOR.fields_by_name[switch]
    assert field.type == descriptor_pb2.FieldDescriptorProto.TYPE_BOOL


@pytest.mark.parametrize(
    "message",
    [
        messages.ExecutorOpts(record_timeline=True),
        messages.RunMetadata(step_stats={"dev_stats": [{"thread_names": {7: "worker"}}]}),
        messages.CostGraphDef.Node.OutputInfo(size=4),
        messages.CostGraphDef.Node(name="nested", compute_cost=3),
        messages.RunMetadata.FunctionGraphs(partition_graphs=[{"node": [{"name": "a"}]}]),
    ],
    ids=lambda message: type(message).__name__,
)
def test_pickles_and_copies(message):
    assert pickle.loads(pickle.dumps(message)) == message
    assert copy.deepcopy(message) == message
