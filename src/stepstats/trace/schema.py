"""The columns of each table. docs/tables.md says what they mean."""

from functools import cache

import polars as pl

Int, Text, Flag = pl.Int64(), pl.String(), pl.Boolean()

# Host time. A range is an annotation: it groups ops, and does not make its thread busy.
HOST_KINDS = ["op", "range", "launch", "sync", "transfer"]
HOST_WORK_KINDS = ["op", "launch", "sync"]
# Accelerator time. The one kind in neither group is "wait": a stream that stands still.
DEVICE_KINDS = ["kernel", "copy", "memset", "collective"]

# In `collectives`, the calls that go from one rank to another, and not through a whole group.
POINT_TO_POINT_CALLS = ["send", "recv", "send_recv", "permute"]

STEP_KINDS = ["train", "eval", "prefill", "decode", "mixed", "compile", "other"]

STEP_KEY = ["rank", "step"]
ALLOCATOR_KEY = ["rank", "step", "allocator", "device"]

TABLES: dict[str, dict[str, pl.DataType]] = {
    "steps": {
        "rank": Int,
        "step": Int,
        "start_ns": Int,
        "end_ns": Int,
        "probe_ns": Int,
        "previous_end_ns": Int,
        "kind": Text,
        "boundary": Text,
        "resident_bytes": Int,
    },
    "ops": {
        "id": Int,
        "rank": Int,
        "step": Int,
        "node": Text,
        "op": Text,
        "kind": Text,
        "device": Text,
        "lane": Text,
        "placement": Text,
        "start_ns": Int,
        "duration_ns": Int,
        "self_ns": Int,
        "parent": Int,
        "module": Text,
        "phase": Text,
        "line": Text,
        "input_shapes": Text,
        "flops": Int,
        "moved_bytes": Int,
        "gap_module": Text,
        "kernel_class": Text,
        "signature": Text,
        "forward_op": Int,
    },
    "allocations": {
        "id": Int,
        "rank": Int,
        "step": Int,
        "allocator": Text,
        "device": Text,
        "bytes": Int,
        "alloc_ns": Int,
        "free_ns": Int,
        "alloc_order": Int,
        "free_order": Int,
        "op_id": Int,
        "category": Text,
        "label": Text,
        "module": Text,
        "line": Text,
    },
    "tensors": {
        "op_id": Int,
        "slot": Int,
        "dtype": Text,
        "shape": pl.List(Int),
        "bytes": Int,
        "allocation": Int,
    },
    "edges": {"producer": Int, "slot": Int, "consumer": Int, "allocation": Int, "control": Flag},
    "allocators": {
        "rank": Int,
        "step": Int,
        "allocator": Text,
        "device": Text,
        "baseline_known": Flag,
        "baseline_inferred": Flag,
        "inferred": Flag,
        "counter_peak_bytes": Int,
        "counter": Text,
        "reserved_bytes": Int,
        "largest_free_bytes": Int,
        "needless_growth_bytes": Int,
        "growth_op": Int,
        "counted_bytes": Int,
        "counted_op": Int,
        "counter_doubt": Text,
        "planned_bytes": Int,
        "planned_held_bytes": Int,
        "unplanned_bytes": Int,
        "replayed_reserved_bytes": Int,
        "expandable_reserved_bytes": Int,
        "private_bytes": Int,
        "spare_bytes": Int,
        "expandable": Flag,
    },
    "failures": {
        "rank": Int,
        "step": Int,
        "allocator": Text,
        "device": Text,
        "requested_bytes": Int,
        "op_id": Int,
        "time_ns": Int,
        "message": Text,
    },
    "runs": {"rank": Int, "run": Text, "script": Text, "versions": Text, "world_size": Int},
    "devices": {"rank": Int, "device": Text, "name": Text, "memory_bytes": Int, "properties": Text},
    "inputs": {"op_id": Int, "position": Int, "item": Int, "dtype": Text, "shape": pl.List(Int)},
    "collectives": {
        "op_id": Int,
        "call": Text,
        "group": Text,
        "ranks": pl.List(Int),
        "sequence": Int,
        "elements": Int,
        "bytes": Int,
        "peer": Int,
    },
    "counters": {
        "rank": Int,
        "step": Int,
        "name": Text,
        "device": Text,
        "time_ns": Int,
        "value": pl.Float64(),
    },
    "calls": {
        "rank": Int,
        "step": Int,
        "module": Text,
        "model": Text,
        "depth": Int,
        "start_ns": Int,
        "end_ns": Int,
        "is_sequence": Flag,
        "side_effect": Text,
        "argument_bytes": pl.List(Int),
    },
    "interruptions": {
        "rank": Int,
        "step": Int,
        "kind": Text,
        "line": Text,
        "reason": Text,
        "cause": Text,
        "duration_ns": Int,
    },
}

# Columns that hold a row number of another table, by the table that they point into.
REFERENCES = {
    "parent": "ops",
    "forward_op": "ops",
    "op_id": "ops",
    "growth_op": "ops",
    "counted_op": "ops",
    "producer": "ops",
    "consumer": "ops",
    "allocation": "allocations",
}

# The tables with no rank or step of their own, by the column that names the op a row belongs to.
OWNERS = {"tensors": "op_id", "edges": "consumer", "inputs": "op_id", "collectives": "op_id"}

# What a reader gets for a column that it leaves out. Every other column is null.
DEFAULTS: dict[str, object] = {
    "rank": 0,
    "step": 0,
    "ops.kind": "op",
    "control": False,
    "baseline_known": False,
    "baseline_inferred": False,
    "inferred": False,
}

is_host = pl.col("kind").is_in(HOST_KINDS)
is_device_work = pl.col("kind").is_in(DEVICE_KINDS)
is_kernel = pl.col("kind").is_in(["kernel", "collective"])
is_work = pl.col("kind").is_in([*HOST_WORK_KINDS, *DEVICE_KINDS])
# On `steps`.
step_kind = pl.col("kind").fill_null("other")
end_ns = (pl.col("start_ns") + pl.col("duration_ns")).alias("end_ns")
# Modules and ops are timed by two clocks, so an op counts as where it is just after its start.
inside_ns = pl.col("start_ns") + (pl.col("duration_ns") // 2).clip(upper_bound=1000)


def conform(table: str, rows: pl.DataFrame | None = None) -> pl.DataFrame:
    """Give `rows` exactly the columns of `table`. Ids become row numbers."""
    columns = TABLES[table]
    if rows is None or rows.is_empty():
        return _empty(table).clone()
    given = rows.schema

    def column(name: str) -> pl.Expr:
        if name == "id":
            return pl.int_range(pl.len())
        default = DEFAULTS.get(f"{table}.{name}", DEFAULTS.get(name))
        if name not in given:
            return pl.lit(default)
        return pl.col(name) if default is None else pl.col(name).fill_null(default)

    def is_right(name: str) -> bool:
        has_default = name == "id" or name in DEFAULTS or f"{table}.{name}" in DEFAULTS
        return not has_default and given.get(name) == columns[name]

    changes = (
        column(name).cast(t).alias(name) for name, t in columns.items() if not is_right(name)
    )
    return rows.with_columns(changes)[list(columns)]


@cache
def _empty(table: str) -> pl.DataFrame:
    return pl.DataFrame(schema=TABLES[table])


def device_kind(device: str) -> str:
    """'gpu' for 'GPU:0' or '/job:worker/task:1/GPU:0'."""
    return device.rsplit("/", 1)[-1].split(":")[0].lower()


def is_on_accelerator(device: pl.Expr) -> pl.Expr:
    return ~device.str.contains("(?i)cpu")


def full_device_name(device: str, rank: int = 0) -> str:
    """The name that TensorFlow gives to one of our devices."""
    task, _, name = device.rpartition("/")
    if not task:
        task = f"/job:localhost/task:{rank}"
    if "/replica:" not in task:
        task = task.replace("/task:", "/replica:0/task:")
    return f"{task}/device:{name}"
