"""Memory snapshots: a real one, and small ones laid out as torch.cuda.memory documents."""

import gzip
import os
import pickle
import random
import struct
import tracemalloc

import pytest
from helpers import SHARED, expected, needs_shared

import stepstats
from stepstats.errors import StepstatsError
from stepstats.formats import load
from stepstats.formats.codecs import plain_pickle

REAL = "memsnapshot/cs336-assignment2.pickle"
TORCH = "/envs/torch/lib/python3.11/site-packages/torch/"
FORWARD = [
    (TORCH + "nn/modules/linear.py", 125, "forward"),
    ("/envs/torch/lib/python3.11/site-packages/timm/layers/mlp.py", 44, "forward"),
    ("/project/model.py", 12, "forward"),
    (TORCH + "nn/modules/module.py", 1750, "_call_impl"),
]
BACKWARD = [("??", 0, "at::_ops::mm::call(at::Tensor)"), ("??", 0, "torch::autograd::Engine::run")]
SETUP = [(TORCH + "nn/modules/module.py", 930, "_apply"), ("/project/train.py", 5, "<module>")]
UPDATE = [("/project/train.py", 30, "update")]


def frames(stack):
    return [{"filename": file, "line": line, "name": name} for file, line, name in stack]


def block(address, size, requested=None, stack=(), state="active_allocated"):
    fields = {"address": address, "size": size, "requested_size": requested or size}
    return {**fields, "state": state, "frames": frames(stack)}


def segment(*blocks, device=0):
    total = sum(b["size"] for b in blocks)
    return {"device": device, "address": 0, "total_size": total, "blocks": list(blocks)}


def history(*actions, timed=True):
    return [
        {"action": action, "addr": address, "size": size, "stream": 0, "frames": frames(stack)}
        | ({"time_us": 1_700_000_000_000_000 + 10 * index} if timed else {})
        for index, (action, address, size, stack) in enumerate(actions)
    ]


def training_step(timed=True):
    """Holds 1500, then 1000, 5000, 7000, 3000, 3512 and 3000 bytes."""
    blocks = [
        block(0, 1024, 1000, SETUP),
        block(1024, 4096, state="inactive"),
        block(5120, 2048, 2000, BACKWARD),
    ]
    actions = history(
        ("free_requested", 9000, 500, ()),
        ("free_completed", 9000, 500, ()),
        ("alloc", 1024, 4000, FORWARD),
        ("free_requested", 1024, 4000, ()),
        ("alloc", 5120, 2000, BACKWARD),
        ("free_completed", 1024, 4000, ()),
        ("alloc", 1024, 512, UPDATE),
        ("free_completed", 1024, 512, ()),
        ("segment_free", 9000, 2048, ()),
        timed=timed,
    )
    return {"segments": [segment(*blocks)], "device_traces": [actions, []]}


@pytest.fixture
def save(tmp_path):
    def save(value):
        path = tmp_path / "file"
        path.write_bytes(value if isinstance(value, bytes) else pickle.dumps(value))
        return path

    return save


def memory(path):
    return stepstats.memory(stepstats.load(path))


@needs_shared
def test_a_real_snapshot_has_its_peak_and_the_users_lines():
    answer = memory(SHARED / REAL)
    (gpu,) = answer["allocators"]
    assert gpu["peak_bytes"] == expected()[REAL]["peak_bytes"]
    assert gpu["peak_bytes"] < gpu["counter_peak_bytes"] < gpu["reserved_bytes"] == 4238344192
    lines = [group["name"] for group in gpu["by_line"] if group["name"]]
    assert lines
    assert all("/assignment2-systems/" in line for line in lines)
    assert not gpu["inferred"]


@needs_shared
def test_a_real_snapshot_unpickles_as_pickle_has_it():
    content = (SHARED / REAL).read_bytes()
    ours = plain_pickle.loads(content, len(content))
    assert ours["external_annotations"][0]["name"] == "Optimizer.step#AdamW.step"
    # Safe now: the line above has shown that it names no code.
    theirs = pickle.loads(content)
    assert ours["device_traces"] == theirs["device_traces"]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_loads_in_every_binary_protocol(protocol):
    value = {
        "numbers": [0, 255, 65535, -1, 2**31, -(2**40), 2**64 - 1, 0.5, True, False, None],
        "text": ["", "µ" * 300, *map(str, range(1500))] * 2,
        "nested": {"one": [{}]},
    }
    content = pickle.dumps({**value, "tuples": [(), (1, 2), (1, 2, 3, 4)]}, protocol)
    assert plain_pickle.loads(content, 10**6) == {**value, "tuples": [[], [1, 2], [1, 2, 3, 4]]}


@pytest.mark.parametrize("timed", [True, False])
def test_the_baseline_is_worked_back_from_the_final_blocks(save, timed):
    answer = memory(save(training_step(timed)))
    (gpu,) = answer["allocators"]
    assert (gpu["device"], gpu["baseline_bytes"], gpu["peak_bytes"]) == ("GPU:0", 1500, 7000)
    assert (gpu["counter_peak_bytes"], gpu["reserved_bytes"]) == (7168, 7168 + 2048)
    assert gpu["largest_free_bytes"] == 4096
    assert [(h["bytes"], h["category"], h["line"], h["label"]) for h in gpu["holders"]] == [
        (4000, "activation", "/project/model.py:12", "forward (forward)"),
        (2000, "gradient", None, "aten::mm (backward)"),
        (1000, "parameter", "/project/train.py:5", "<module> (setup)"),
    ]
    assert any("stand-ins" in warning for warning in answer["warnings"]) != timed


def test_an_annotation_gives_the_phase_where_the_stack_does_not(save):
    snapshot = training_step()
    at_us = snapshot["device_traces"][0][6]["time_us"]
    snapshot["external_annotations"] = [
        {"stage": stage, "name": "Optimizer.step#SGD.step", "device": 0, "time_us": at_us + by}
        for stage, by in (("START", -1), ("END", 15))
    ]
    made = stepstats.load(save(snapshot)).allocations.filter(bytes=512)
    assert made.select("label", "category").rows() == [("update (optimizer)", "temporary")]


def test_a_bare_list_of_old_segments_is_its_own_answer(save):
    old = {"addr": 0, "real_size": 1000, "frames": frames(SETUP)}
    blocks = [
        {"size": 1024, "state": "active_allocated", "history": [old]},
        {"size": 512, "state": "active_pending_free"},
        {"size": 2048, "state": "inactive"},
    ]
    answer = memory(save([segment(*blocks, device=1)]))
    (gpu,) = answer["allocators"]
    assert (gpu["device"], gpu["peak_bytes"], gpu["reserved_bytes"]) == ("GPU:1", 1512, 3584)
    assert gpu["holders"][0]["line"] == "/project/train.py:5"
    assert "no history" in answer["warnings"][0]


def test_a_failed_request_lists_what_was_held_then(save):
    snapshot = training_step()
    actions = snapshot["device_traces"][0]
    failure = {"action": "oom", "size": 2**33, "device_free": 2**20, "frames": frames(FORWARD)}
    actions.insert(5, {**failure, "time_us": actions[5]["time_us"]})
    (failed,) = memory(save(snapshot))["out_of_memory"]
    assert (failed["requested_bytes"], failed["held_bytes"]) == (2**33, 7000)
    assert "model.py:12, with 1.0 MiB free" in failed["message"]


def test_a_history_that_disagrees_with_the_blocks_says_so(save):
    snapshot = training_step()
    snapshot["device_traces"][0][7]["size"] = "junk"
    answer = memory(save(snapshot))
    assert "1 event could not be read" in answer["warnings"][0]
    assert "baseline_bytes" in answer["allocators"][0]["inferred"]


@pytest.mark.parametrize("kind", [pytest.param("real", marks=needs_shared), "step", "no history"])
def test_answers_are_the_same_after_convert(save, tmp_path, kind):
    snapshot = training_step()
    snapshot["device_traces"][0].append({"action": "oom", "size": 2**33})
    path = (
        SHARED / REAL
        if kind == "real"
        else save(snapshot if kind == "step" else snapshot["segments"])
    )
    stepstats.convert(path, tmp_path / "out.pb", to="pb")
    before, after = stepstats.load(path), stepstats.load(tmp_path / "out.pb")
    assert stepstats.memory(before) == stepstats.memory(after)
    assert stepstats.top(before, by="line") == stepstats.top(after, by="line")
    assert stepstats.summary(before) | {"format": ""} == stepstats.summary(after) | {"format": ""}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("inside_snapshot", [True, False])
def test_a_pickle_that_names_code_is_refused_and_not_run(save, tmp_path, protocol, inside_snapshot):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    value = {"segments": [MakesAFolder()]} if inside_snapshot else MakesAFolder()
    with pytest.raises(StepstatsError, match="names a class or function"):
        stepstats.load(save(pickle.dumps(value, protocol)))
    assert not (tmp_path / "ran").exists()


OPENING = b"\x80\x04}\x8c\x08segments"
GREEDY = {
    "length": OPENING + b"\x8e" + struct.pack("<Q", 2**40),
    "memo index": OPENING + b"]r" + struct.pack("<I", 2**31) + b"s.",
    "shared blocks": pickle.dumps([segment(*[block(0, 512)] * 5000)] * 5000),
    "gzipped objects": gzip.compress(OPENING + b"N" * 8_000_000),
}


@pytest.mark.parametrize("name", GREEDY)
@pytest.mark.exhaustive
def test_a_small_file_cannot_demand_much(save, name):
    path = save(GREEDY[name])
    tracemalloc.start()
    try:
        with pytest.raises(StepstatsError, match=r"damaged|the limit"):
            stepstats.load(path)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_a_key_of_shared_tuples_is_not_hashed():
    doubling = b")" + b"".join(b"\x94h%c\x86" % index for index in range(100))
    assert plain_pickle.loads(b"\x80\x04}" + doubling + b"Ns.", 1000) == {}


@pytest.mark.parametrize("protocol", [2, 4])
def test_numbers_never_become_keys_as_they_could_be_chosen_to_collide(protocol):
    for value in ({"a": 1, 2**61: 2}, {1.5: 0, "a": 1}, {"a": 1, **dict.fromkeys(range(2000))}):
        assert plain_pickle.loads(pickle.dumps(value, protocol), 10**5) == {"a": 1}
    assert plain_pickle.loads(pickle.dumps([{7}, frozenset({8})], 4), 100) == [[7], [8]]


@pytest.mark.parametrize("key", [b"K\x07\x94", b"K\x07(e\x94", b"K\x07K\x07\x86\x94"])
def test_nothing_but_text_comes_back_from_the_memo_as_a_key(key):
    with pytest.raises(ValueError, match="corrupt"):
        plain_pickle.loads(b"\x80\x04" + key + b"}(h\x00Nu.", 100)


def test_equal_keys_are_one_object_and_need_no_comparing():
    one, other = plain_pickle.loads(pickle.dumps(["ab" * n + "ab" * (50 - n) for n in (1, 2)]), 999)
    assert one is other


def test_text_that_is_not_unicode_is_mended():
    assert plain_pickle.loads(pickle.dumps(["a\udc80"]), 100) == ["a" + "\ufffd" * 3]


def test_a_container_can_go_in_the_memo_after_its_items_as_pytorch_writes_it():
    content = b"\x80\x02](}(X\x01\x00\x00\x00aq\x00](eq\x01uq\x02h\x02h\x01e."
    assert plain_pickle.loads(content, 100) == pickle.loads(content) == [{"a": []}, {"a": []}, []]


def test_other_pickles_empty_snapshots_and_cut_ones_are_told_apart(save):
    for value, message in [
        ({"loss": [1.0]}, "not a trace"),
        ({"segments": [], "device_traces": [[]]}, "nothing recorded"),
        (pickle.dumps(training_step())[:-40], "damaged"),
    ]:
        with pytest.raises(StepstatsError, match=message):
            stepstats.load(save(value))


def test_mutations_give_answers_or_clean_refusals(save):
    rng, content, answered = random.Random(0), pickle.dumps(training_step()), 0
    for _ in range(150):
        mutated = bytearray(content)
        mutated[rng.randrange(len(content))] = rng.randrange(256)
        try:
            load.load(save(bytes(mutated)))
            answered += 1
        except StepstatsError:
            pass
    assert 0 < answered < 150
