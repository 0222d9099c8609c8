"""Our ExecutorOpts, as bytes in a RunGraph call to a real TensorFlow worker.

That server listens on every interface, so it runs only in a network namespace of its own.
"""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stepstats.formats.codecs.wire import field
from stepstats.messages import ExecutorOpts, RunMetadata

pytestmark = pytest.mark.tensorflow

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
SWITCHES = list(ExecutorOpts.DESCRIPTOR.fields_by_name)
ADDRESS = "127.0.0.1:2222"


def network_namespace():
    return str(Path("/proc/self/ns/net").readlink())


def fields_of(payload):
    from google.protobuf import empty_pb2, unknown_fields

    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(payload))
    return {entry.field_number: entry.data for entry in fields}


def ask_a_worker(outer_namespace):
    """For each combination of switches, print the nodes in each part of the worker's reply."""
    assert network_namespace() != outer_namespace
    import grpc
    import tensorflow as tf

    server = tf.distribute.Server({"worker": [ADDRESS]})
    with tf.Graph().as_default() as graph, tf.device("/job:worker/replica:0/task:0/device:CPU:0"):
        tf.raw_ops.RandomUniform(shape=[8], dtype=tf.float32, name="noise")
    channel = grpc.insecure_channel(ADDRESS, options=[("grpc.enable_http_proxy", 0)])

    def call(method, request):
        stub = channel.unary_unary(f"/tensorflow.WorkerService/{method}")
        return fields_of(stub(request, timeout=30, wait_for_ready=True))

    handle = call("RegisterGraph", field(2, graph.as_graph_def().SerializeToString()))[1]
    for step, values in enumerate(itertools.product([False, True], repeat=4), start=1):
        switches = dict(zip(SWITCHES, values, strict=True))
        opts = ExecutorOpts(**switches).SerializeToString()
        reply = call("RunGraph", field(1, handle) + bytes([2 << 3, step]) + field(5, opts))
        # The reply's fields 2 and 4 have the types of RunMetadata's 1 and 3.
        parts = RunMetadata.FromString(field(1, reply.get(2, b"")) + field(3, reply.get(4, b"")))
        timed = [r.node_name for device in parts.step_stats.dev_stats for r in device.node_stats]
        print(json.dumps([switches, timed, [n.name for n in parts.partition_graphs[0].node]]))
    del server


@pytest.mark.exhaustive
def test_the_switches_turn_a_workers_outputs_on_and_off():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("cannot make a network namespace")
    command = [*ISOLATED, sys.executable, __file__, network_namespace()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    replies = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(replies) == 16
    for switches, timed, partitioned in replies:
        assert ("noise" in partitioned) == switches.pop("record_partition_graphs")
        # A worker returns step_stats for any of the other three.
        assert ("noise" in timed) == any(switches.values())


if __name__ == "__main__":
    ask_a_worker(sys.argv[1])
