"""TensorBoard event files to and from Trace. Each run metadata in one is a step."""

import time
from collections.abc import Iterator
from dataclasses import replace

import polars as pl
from google.protobuf.message import DecodeError

from stepstats.formats.codecs import tfrecord
from stepstats.formats.runmetadata import details, write
from stepstats.formats.runmetadata import read as runmetadata
from stepstats.formats.source import Source
from stepstats.messages import ExecutorOpts, GraphDef, RunMetadata
from stepstats.messages._schema.event_pb2 import Event, TaggedRunMetadata
from stepstats.messages._schema.frame_pb2 import RunMetadataFrame
from stepstats.trace import units
from stepstats.trace.joining import concat, with_key
from stepstats.trace.making import make_trace
from stepstats.trace.model import Trace
from stepstats.trace.schema import full_device_name, is_host

FORMAT = "TensorBoard"
FILE_NAMES = ("*tfevents*",)

# TensorBoard reads any file with "tfevents" in its name, and takes its folder for a run.
EVENT_FILE = "rank-{}/events.out.tfevents.stepstats"

_PLUGINS = ("graph_run_metadata", "graph_run_metadata_graph")


def recognises(source: Source) -> bool:
    head = source.head
    # Data sets have the same framing, but only an event starts with a time: field 1, a double.
    is_event = head[tfrecord.HEADER_BYTES :][:1] in (b"\x09", b"")
    has_version = head[23:35] == b"brain.Event:"
    return has_version or (is_event and tfrecord.starts_with_header(head))


def read(source: Source) -> Trace:
    warnings: list[str] = []
    traces = []
    for step, payload in payloads(source, warnings):
        trace = runmetadata.from_payload(payload)
        traces.append(with_key(trace, step=pl.lit(step)) if len(trace.steps) == 1 else trace)
    whole = concat(traces or [make_trace(FORMAT)])
    return replace(whole, format=FORMAT, warnings=(*warnings, *whole.warnings))


def payloads(source: Source, warnings: list[str]) -> Iterator[tuple[int, bytes]]:
    """Each step's number and binary RunMetadata.

    Steps have their events' numbers, or count from 0 if those repeat: the step is an optional
    argument of `add_run_metadata`. One that stepstats recorded keeps the number that it has.
    """
    records = tfrecord.Records(source.chunks())
    found: list[tuple[int, bytes, list[int]]] = []
    plugin_tags: set[bytes] = set()
    unparsed = untimed = 0
    for content in records:
        try:
            event = Event.FromString(content)
            for payload in _run_metadata(event, plugin_tags):
                devices = RunMetadata.FromString(payload).step_stats.dev_stats
                if stored := RunMetadataFrame.FromString(payload).details:
                    found.append((event.step, payload, details.Stored(stored).steps))
                elif any(device.node_stats for device in devices):
                    found.append((event.step, payload, []))
                else:
                    untimed += 1
        except DecodeError:
            unparsed += 1

    faults = []
    if bad := records.damaged + unparsed:
        faults.append(f"{units.count(bad, 'record')} could not be read")
    if records.cut_short or source.cut_short:
        faults.append("the file ends early")
    if faults and not found:
        raise source.damaged(f"{' and '.join(faults)}, and the rest has no run metadata")
    warnings.extend(f"{fault}; every whole record was read" for fault in faults)
    if untimed:
        warnings.append(f"set aside {units.count(untimed, 'run')} with no timeline")

    numbered = len({step for step, _, _ in found if step >= 0}) == len(found)
    for position, (step, payload, own_steps) in enumerate(found):
        yield own_steps[0] if own_steps else step if numbered else position, payload


def _run_metadata(event: Event, plugin_tags: set[bytes]) -> Iterator[bytes]:
    if event.HasField("tagged_run_metadata"):
        yield event.tagged_run_metadata.run_metadata
    for value in event.summary.value:
        # A writer may name the plugin only with a tag's first value.
        if value.metadata.plugin_data.plugin_name in _PLUGINS:
            plugin_tags.add(value.tag)
        if value.tag in plugin_tags:
            yield from value.tensor.string_val


def to_files(trace: Trace) -> dict[str, bytes]:
    """A run per rank: its graph, and a tagged run metadata for each step."""
    files, now = {}, time.time()
    opts = ExecutorOpts(record_timeline=True)
    for rank in trace.steps["rank"].unique().sort():
        run = trace.select(rank=rank)
        events = [
            Event(wall_time=now, file_version="brain.Event:2"),
            Event(wall_time=now, graph_def=_graph(run, rank)),
        ]
        for step in run.steps["step"]:
            payload = write.to_payload(run.select(step=step), opts)
            tagged = TaggedRunMetadata(tag=f"step {step}", run_metadata=payload)
            events.append(Event(wall_time=now, step=step, tagged_run_metadata=tagged))
        files[EVENT_FILE.format(rank)] = b"".join(
            tfrecord.record(event.SerializeToString()) for event in events
        )
    return files


def _graph(run: Trace, rank: int) -> bytes:
    """A node for each name in any step, since TensorBoard finds a node's times by its name.

    An op that has no inputs hangs, by a control edge, on the op that enclosed or launched it.
    """
    ops = run.ops.with_columns(pl.col("node").fill_null(""))
    nesting = ops.filter(~pl.col("id").is_in(run.edges["consumer"].implode())).select(
        producer="parent", consumer="id", control=True
    )
    edges = pl.concat([run.edges, nesting], how="diagonal").drop_nulls("producer")
    source, slot = pl.col("source"), pl.col("slot")
    inputs = (
        edges.with_columns(
            source=ops["node"].gather(edges["producer"]), node=ops["node"].gather(edges["consumer"])
        )
        .filter(source != pl.col("node"))
        .sort("control", maintain_order=True)
        .group_by("node")
        .agg(
            inputs=pl.when("control")
            .then("^" + source)
            .when(slot > 0)
            .then(pl.format("{}:{}", source, slot))
            .otherwise(source)
            .unique(maintain_order=True)
        )
    )
    home = pl.when(is_host).then(pl.coalesce("placement", "device")).otherwise("device")
    nodes = ops.select("node", "op", home=home).unique("node", keep="first", maintain_order=True)
    devices = {name: full_device_name(name, rank) for name in nodes["home"].drop_nulls().unique()}
    graph = GraphDef()
    # NodeDef is recursive, which the column encoder cannot write.
    for name, op, device, names in nodes.join(
        inputs, on="node", how="left", maintain_order="left"
    ).iter_rows():
        graph.node.add(name=name, op=op, device=devices.get(device), input=names)
    # The run metadata puts memory that no op allocated on a node of this name.
    if "_SOURCE" not in nodes["node"]:
        graph.node.add(name="_SOURCE", op="NoOp")
    return graph.SerializeToString()
