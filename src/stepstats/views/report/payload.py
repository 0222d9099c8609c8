"""The types of all that the page is given. Times count from the start of their step.

scripts/generate_page_types.py writes web/src/data.ts from these.
"""

from typing import TypedDict

from stepstats.analysis.diff import Diff
from stepstats.analysis.measures.holders import Holder
from stepstats.analysis.summary import Cost, Peak, Summary


class LaneRow(TypedDict):
    lane: str
    depth: int
    count: int


class Lanes(TypedDict):
    """Columns with an entry per op, by row and then by start.

    A text is a position in `texts`, or -1 for none. `labels` and `short_labels` follow `texts`.
    """

    rows: list[LaneRow]
    texts: list[str]
    labels: list[str]
    short_labels: list[str]
    op: list[int]
    module: list[int]
    phase: list[int]
    line: list[int]
    input_shapes: list[int]
    start_ns: list[int]
    duration_ns: list[int]
    self_ns: list[int]
    critical: list[int]


class Module(TypedDict):
    """A module with its submodules, in all and for each pass."""

    name: str
    parent: str
    all_ns: int | None
    all_bytes: int | None
    forward_ns: int | None
    forward_bytes: int | None
    backward_ns: int | None
    backward_bytes: int | None


class OpRow(TypedDict):
    op: str
    label: str
    module: str | None
    phase: str | None
    input_shapes: str | None
    count: int
    self_ns: int
    device_ns: int | None
    allocated_bytes: int | None
    flops: int | None
    moved_bytes: int | None
    flops_per_s: float | None


class FlowNode(TypedDict):
    name: str
    time_ns: int


class FlowLink(TypedDict):
    source: str
    target: str
    bytes: int | None


class Flow(TypedDict):
    nodes: list[FlowNode]
    links: list[FlowLink]


class NamedHolder(Holder):
    name: str


class Buffer(NamedHolder):
    """It is held from moment `first` up to, and not at, moment `until`."""

    first: int
    until: int


class Levels(TypedDict):
    time_ns: list[int]
    held_bytes: list[int]


class Band(TypedDict):
    """What one group holds at each moment. The small groups share a band with no name."""

    name: str | None
    held_bytes: list[int]


class Stacks(TypedDict):
    category: list[Band]
    module: list[Band]


class Allocator(TypedDict):
    """`moments` are the memory view's points, and `curve` has the timeline's finer ones."""

    name: str
    device: str
    inferred: bool
    baseline_known: bool
    baseline_inferred: bool
    counter: str | None
    counter_peak_bytes: int | None
    peak_moment: int
    moments: Levels
    curve: Levels
    stacks: Stacks
    buffers: list[Buffer]


class Step(TypedDict):
    rank: int
    step: int
    length_ns: int
    timeline: Lanes | None
    modules: list[Module]
    ops: list[OpRow]
    graph: Flow | None
    allocators: list[Allocator]


class JobRank(TypedDict):
    rank: int
    waiting_by_step_ns: list[int | None]
    compute_by_step_ns: list[int | None]


class Job(TypedDict):
    """Several ranks. Each list by step follows `steps`."""

    steps: list[int]
    omitted_steps: int
    ranks: list[JobRank]
    has_waiting: bool
    stragglers: list[int]
    verdict: str
    causes: list[str]
    warnings: list[str]


class LabelledCost(Cost):
    label: str


class Missing(TypedDict):
    """What the page says where the trace lacks something."""

    memory: str
    modules: str
    kernels: list[str]


class Report(TypedDict):
    """`peak` is that of the scarcest memory. `opening_step` is a position in `steps`."""

    title: str
    summary: Summary
    top_ops: list[LabelledCost]
    peak: Peak | None
    peak_holders: list[NamedHolder]
    failures: list[str]
    steps: list[Step]
    opening_step: int
    job: Job | None
    diff: Diff | None
    thinned: list[str]
    missing: Missing
