"""A Trace to a pprof profile. A stack runs from the outermost module to the line, then the op."""

import gzip

import polars as pl

from stepstats.errors import StepstatsError
from stepstats.formats.codecs import columns
from stepstats.messages._schema.pprof_pb2 import Profile
from stepstats.trace.model import Trace
from stepstats.trace.schema import is_device_work, is_host
from stepstats.trace.scopes import LAST_SEGMENT, module_or_phase


def to_profile(trace: Trace) -> bytes:
    if trace.ops.is_empty():
        raise StepstatsError("a pprof profile is of ops, and the trace has none; try parquet")
    costs, units = _costs(trace)
    samples = (
        costs.group_by("module", "line", "op", "phase", maintain_order=True)
        .agg(pl.col(list(units)).sum())
        .with_row_index("sample")
    )
    frames = _frames(samples)
    functions = frames.select("name", "file", "number").unique(
        "name", keep="first", maintain_order=True
    )
    functions = functions.with_row_index("id", 1)
    fixed = pl.Series(["", "phase", *units, *units.values()])
    strings = pl.concat([fixed, samples["phase"], functions["name"], functions["file"]])
    strings = strings.drop_nulls().unique(maintain_order=True)

    def index(text: pl.Expr) -> pl.Expr:
        return text.replace_strict(strings, pl.int_range(len(strings), eager=True), default=0)

    stacks = (
        frames.join(functions.select("name", "id"), on="name", maintain_order="left")
        .group_by("sample")
        .agg(location_id="id")
    )
    label = pl.struct(key=index(pl.lit("phase")), str=index(pl.col("phase")))
    sample = pl.struct(
        "location_id", value=pl.concat_list(list(units)), label=pl.concat_list(label)
    )
    types = pl.DataFrame({"type": list(units), "unit": list(units.values())})
    line = pl.struct(function_id="id", line=pl.col("number").fill_null(0))
    function = pl.struct("id", name=index(pl.col("name")), filename=index(pl.col("file")))
    profile = pl.DataFrame(
        {
            "sample_type": types.select(index(pl.all())).to_struct().implode(),
            "sample": samples.join(stacks, on="sample", maintain_order="left")
            .select(sample)
            .to_series()
            .implode(),
            "location": functions.select("id", line=pl.concat_list(line)).to_struct().implode(),
            "function": functions.select(function).to_series().implode(),
            "string_table": strings.implode(),
            "default_sample_type": [strings.index_of(next(iter(units)))],
        }
    )
    return gzip.compress(columns.encode(Profile, profile)[0], mtime=0)


def _costs(trace: Trace) -> tuple[pl.DataFrame, dict[str, str]]:
    """What each op alone cost, and the unit of each figure that the trace can give."""
    ops = trace.ops
    allocated = "allocated_inferred" if trace.allocators["inferred"].any() else "allocated"
    sizes = (
        trace._buffers.rows.drop_nulls(["op_id", "alloc_ns"])
        .group_by(id="op_id")
        .agg(pl.col("bytes").sum().alias(allocated))
    )
    costs = ops.join(sizes, on="id", how="left", maintain_order="left").with_columns(
        module=module_or_phase,
        op=pl.col("op").fill_null("(no op)"),
        phase=pl.col("phase").fill_null("(no phase)"),
        device=pl.col("duration_ns") * is_device_work,
        host=pl.col("self_ns") * is_host,
    )
    units = {"device": "nanoseconds", "host": "nanoseconds", allocated: "bytes"}
    if not ops.select(is_device_work.any()).item():
        del units["device"]
    if trace.allocators.is_empty():
        del units[allocated]
    return costs.filter(pl.col("kind") != "wait"), units


def _frames(samples: pl.DataFrame) -> pl.DataFrame:
    """A row per frame of each sample, the leaf first."""
    line = pl.col("line")
    levels = [
        samples.select("sample", name="op"),
        samples.drop_nulls("line").select(
            "sample",
            name=line,
            file=line.str.extract(r"^(.*):\d+"),
            number=line.str.extract(r"^.*:(\d{1,9})").cast(pl.Int64, strict=False),
        ),
        samples.select("sample", name="module"),
    ]
    while len(levels[-1]):
        above = levels[-1].with_columns(pl.col("name").str.replace(LAST_SEGMENT, ""))
        levels.append(above.filter(pl.col("name") != ""))
    return pl.concat(levels, how="diagonal")
