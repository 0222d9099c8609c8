"""Gaps and repeated layers, on cases small enough to check by hand."""

import polars as pl
import pytest
from queued_loop import MS, loop

import stepstats
from stepstats.analysis.measures import gaps, repeats
from stepstats.trace.making import make_trace
from stepstats.trace.model import changed
from stepstats.trace.steps import back_to_back


def gaps_in(work, *bounds):
    """`work` has a (step, start, end) per op, and `bounds` a (start, end) per step."""
    columns = dict.fromkeys(["step", "start_ns", "end_ns"], pl.Int64)
    ops, steps = (
        pl.DataFrame(rows, columns, orient="row").with_columns(rank=0)
        for rows in (work, [(step, *span) for step, span in enumerate(bounds)])
    )
    found = gaps.in_steps(ops.with_columns(id=pl.int_range(pl.len())), steps)
    return found.sort("step", "start_ns").select("start_ns", "end_ns", "previous", "next").rows()


def test_gaps_lie_before_between_and_after_the_ops():
    work = [(0, 10, 50), (0, 20, 30), (0, 40, 60), (0, 60, 70), (0, 80, 90)]
    assert gaps_in(work, (0, 100)) == [(0, 10, None, 0), (70, 80, 3, 4), (90, 100, 4, None)]


def test_one_steps_ops_do_not_fill_anothers_gaps():
    assert gaps_in([(0, 0, 200)], (0, 200), (100, 150)) == [(100, 150, None, None)]


def test_gaps_are_cut_to_the_step():
    work = [(0, 0, 5), (0, 20, 30), (0, 50, 60), (0, 70, 80)]
    assert gaps_in(work, (10, 40)) == [(10, 20, 0, 1), (30, 40, 1, 2)]


def test_loading_after_a_steps_last_op_does_not_make_the_step_a_gap():
    rows = [
        {"step": step, "start_ns": (102 * step + start) * MS, "duration_ns": length * MS} | more
        for step in range(4)
        for start, length, more in [
            (0, 50, {"op": "mm", "kind": "op", "phase": "forward"}),
            (50, 50, {"op": "mm", "kind": "op", "phase": "forward", "gap_module": "model"}),
            (101, 1, {"op": "next", "kind": "range", "phase": "data"}),
        ]
    ]
    trace = back_to_back(
        make_trace("made up", ops=pl.DataFrame(rows).with_columns(device=pl.lit("CPU:0")))
    )
    assert stepstats.summary(trace)["findings"] == []


@pytest.mark.parametrize(
    ("module", "every", "outermost"),
    [
        ("blocks.3.mlp.0", "blocks.*.mlp.*", "blocks.*.mlp.0"),
        ("layer_12/dense_1", "layer_*/dense_*", "layer_*/dense_1"),
        ("0.1.2.fc", "*.*.*.fc", "*.1.2.fc"),
        ("layer1.conv2d.fc1", *["layer1.conv2d.fc1"] * 2),
    ],
)
def test_starring(module, every, outermost):
    assert repeats.patterns(pl.Series([module, None, module])).to_list() == [every, None, every]
    assert repeats.outermost_starred(module) == outermost


def test_names_sort_by_their_numbers():
    names = pl.DataFrame({"name": ["a.10.b", "a.2.b.10", "a.2.b.9"]})
    in_order = names.sort(repeats.numerical_order(pl.col("name")))["name"]
    assert in_order.to_list() == ["a.2.b.9", "a.2.b.10", "a.10.b"]


def test_a_steps_kind_is_not_taken_for_an_ops():
    plain = loop(200, 10)
    kinded = changed(plain, steps=plain.steps.with_columns(kind=pl.lit("train")))
    for key in ("step_ns", "wall_ns", "devices", "findings"):
        assert stepstats.summary(kinded)[key] == stepstats.summary(plain)[key]
    for ask in (stepstats.path, lambda trace: stepstats.diff(trace, trace)):
        assert ask(kinded) == ask(plain)
    assert stepstats.ranks(kinded) == stepstats.ranks(plain) | {"kind": "train"}


def test_layers_fold_at_each_level_and_a_name_of_endless_parts_stays_whole():
    endless = "a1." * 50_000
    names = [f"blocks.{block}.fc{layer}" for block in (0, 1) for layer in (1, 2, 3)]
    ops = pl.DataFrame({"module": [*names, "head1", "head2", endless]}).with_columns(
        op=pl.lit("mm"), input_shapes=pl.lit("[]"), phase=pl.lit("forward"), kind=pl.lit("op")
    )
    folded = repeats.folded(ops["module"], ops).to_list()
    assert folded == [*["blocks.*.fc*"] * 6, "head1", "head2", endless]
