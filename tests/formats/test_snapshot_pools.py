"""A snapshot's pools and segments, and the model of the caching allocator."""

import pickle
import random

import pytest
from helpers import SHARED, needs_shared, output

import stepstats
from stepstats.analysis.findings import fragmentation
from stepstats.dialects.pytorch import caching_allocator as model
from stepstats.dialects.pytorch.caching_allocator import Free, Held, ReleaseCache, Request, Segment
from stepstats.formats.snapshot import _replayed, entries, pools
from stepstats.formats.source import Source

MIB = 2**20
GPU_TRACES = SHARED.parent / "gpu_traces"
needs_gpu_traces = pytest.mark.skipif(not GPU_TRACES.is_dir(), reason="needs ../shared/gpu_traces")


def segment(address, *sizes, **fields):
    """Negative sizes are free blocks."""
    blocks = [{"size": abs(s), "state": "active_allocated" if s > 0 else "inactive"} for s in sizes]
    return {"address": address, "total_size": sum(map(abs, sizes)), "blocks": blocks, **fields}


def action(name, address, size, **fields):
    return {"action": name, "addr": address, "size": size, "time_us": 10**15, **fields}


@pytest.fixture
def read(tmp_path):
    def read(segments, history=(), **fields):
        """The allocator's row, and the finding of fragmentation if there is one."""
        snapshot = {"segments": segments, "device_traces": [list(history)], **fields}
        (tmp_path / "snapshot").write_bytes(pickle.dumps(snapshot))
        trace = stepstats.load(tmp_path / "snapshot")
        found = fragmentation.scattered(trace)
        return stepstats.memory(trace)["allocators"][0], found and found.finding

    return read


@pytest.mark.parametrize("seed", range(2))
def test_idle_blocks_are_fragmentation_only_outside_private_pools(read, tmp_path, seed):
    rng = random.Random(seed)
    size, count, base = rng.randrange(60, 90) * 2 * MIB, rng.randrange(5, 9), rng.randrange(9) << 40
    pool = rng.choice([(rng.randrange(1, 9), 0), (0, rng.randrange(1, 9))])
    weights = segment(base, 500 * MIB)
    idle = [segment(base + (n + 1 << 32), -size) for n in range(count)]
    graph = [
        segment(base + (n + 20 << 32), -size * 4, segment_pool_id=pool) for n in range(count // 2)
    ]
    gpu, finding = read([weights, *({**each, "segment_pool_id": pool} for each in idle)])
    assert finding is None
    assert (gpu["private_bytes"], gpu["largest_free_bytes"]) == (count * size, 0)
    assert "Private pools" in output("memory", tmp_path / "snapshot")
    assert read([weights, *idle])[1]["saving_bytes"] == count * size

    # A graph's large blocks do not hide the scraps beside them, nor does what its capture held.
    start = graph[0]["address"]
    capture = [
        action(name, start, size * 4) for name in ("segment_alloc", "alloc", "free_completed")
    ]
    gpu, finding = read([weights, *idle, *graph], capture)
    assert finding["saving_bytes"] == count * size
    assert (gpu["peak_bytes"], gpu["replayed_reserved_bytes"]) == (500 * MIB + size * 4, None)


def test_a_graph_that_is_gone_left_no_fragmentation(read):
    names = ("segment_alloc", "alloc", "free_completed")
    sizes = {n << 32: 200 * MIB for n in range(1, 6)}
    history = [action(name, *place, pool_id=(1, 0)) for place in sizes.items() for name in names]
    history += [action("segment_free", *place, pool_id=(1, 0)) for place in sizes.items()]
    gpu, finding = read([segment(0, 100 * MIB)], history)
    assert (gpu["reserved_bytes"], finding) == (1100 * MIB, None)


@pytest.mark.parametrize("seed", range(2))
def test_expandable_segments_strand_only_parts_of_pages(read, seed):
    rng = random.Random(seed)
    pages, count, base = rng.randrange(3, 8), rng.randrange(30, 50), rng.randrange(99) * 2 * MIB
    holes = [20 * MIB, -pages * 20 * MIB] * count
    assert read([segment(base, *holes)])[1]["saving_bytes"] == count * pages * 20 * MIB
    gpu, finding = read([segment(base, *holes, is_expandable=True)])
    assert (gpu["expandable"], finding) == (True, None)

    used = rng.randrange(2, 6) * MIB
    _, finding = read([segment(base, *[used, used - 40 * MIB] * count, is_expandable=True)])
    assert finding["saving_bytes"] == count * (20 * MIB - used)
    assert "expandable_segments:True" not in finding["change"]


def test_mapping_and_unmapping_count_as_reserving(read):
    history = [
        action("segment_map", 40 * MIB, 60 * MIB),
        action("alloc", 40 * MIB, 50 * MIB),
        action("free_completed", 40 * MIB, 50 * MIB),
        action("segment_unmap", 40 * MIB, 60 * MIB),
    ]
    gpu, _ = read([segment(0, 40 * MIB, is_expandable=True)], history)
    assert (gpu["reserved_bytes"], gpu["replayed_reserved_bytes"]) == (100 * MIB, None)


def requests(*sizes_mib):
    return [Request(key, int(size * MIB)) for key, size in enumerate(sizes_mib)]


@pytest.mark.parametrize(
    ("events", "reserved_mib"),
    [
        (requests(1, 1), 2),
        (requests(1, 1, 1e-6), 4),
        (requests(1.001), 20),
        (requests(9, 9, 2), 20),
        (requests(10), 10),
        (requests(10.5, 1.5), 12),
        # The last MiB of the first segment is too little to split off.
        ([*requests(9, 10), Free(0), Request(2, 10 * MIB)], 30),
        ([*requests(7, 6, 7), Free(0), Free(2), Request(3, 14 * MIB)], 34),
        ([*requests(7, 6, 7), Free(0), Free(2), Free(1), Request(3, 20 * MIB)], 20),
        # The smallest block that fits is taken, which leaves the larger one whole.
        ([*requests(40, 30), Free(0), Free(1), *requests(25, 40)], 70),
        ([*requests(30), Free(0), Request(1, 30 * MIB, stream=7)], 60),
        ([*requests(30), Free(0), *requests(40)], 70),
        ([*requests(30), Free(0), ReleaseCache(), *requests(40)], 40),
        ([*requests(5, 5), Free(0), ReleaseCache(), Request(2, 40 * MIB)], 60),
    ],
)
def test_the_allocators_rules_by_hand(events, reserved_mib):
    assert model.most_reserved_bytes(events) == reserved_mib * MIB


@pytest.mark.parametrize(
    ("events", "mapped_mib"),
    [
        (requests(1, 1, 1e-6), 4),
        (requests(1.001), 20),
        (requests(30, 30), 60),
        ([*requests(30), Free(0), *requests(40)], 40),
        ([*requests(30), Free(0), Request(1, 30 * MIB, stream=7)], 80),
        # A hole that is too small stays reserved, until the cache is released.
        ([*requests(40, 20), Free(0), Request(2, 60 * MIB)], 120),
        ([*requests(40, 20), Free(0), ReleaseCache(), Request(2, 60 * MIB)], 80),
    ],
)
def test_the_rules_of_expandable_segments_by_hand(events, mapped_mib):
    assert model.most_mapped_bytes(events) == mapped_mib * MIB


def test_the_finding_says_what_expandable_segments_would_save(read):
    def growing(kept_mib):
        """Ever larger tensors. After each comes one that is kept, if it has a size."""
        segments, history = [], []
        for number, size in enumerate(range(200 * MIB, 320 * MIB, 20 * MIB), start=1):
            large, kept = (number << 32, size), (number << 40, kept_mib * MIB)
            history += [action("segment_alloc", *large), action("alloc", *large)]
            segments.append(segment(large[0], -size))
            if kept_mib:
                history += [action("segment_alloc", *kept), action("alloc", *kept)]
                segments.append(segment(*kept))
            history.append(action("free_completed", *large))
        return read(segments, history)[1]

    finding = growing(0)
    assert finding["saving_bytes"] == (1500 - 300) * MIB
    assert "expandable_segments:True, with which" in finding["change"]
    # Each kept tensor is too large for the holes, and so walls in another.
    finding = growing(320)
    assert finding["evidence"]["expandable_reserved_bytes"] == (1500 + 6 * 320) * MIB
    assert "expandable_segments:True" not in finding["change"]


def test_a_replay_can_begin_with_segments_in_use():
    before = [
        Segment(0, 40 * MIB, held=[Held("a", 10 * MIB, 19 * MIB), Held("b", 30 * MIB, MIB * 2)])
    ]
    assert model.most_reserved_bytes(requests(10, 8), before) == 40 * MIB
    assert model.most_reserved_bytes(requests(11), before) == 52 * MIB
    assert model.most_reserved_bytes([Free("a"), *requests(30)], before) == 40 * MIB
    with pytest.raises(ValueError, match="outside its segment"):
        model.Allocator([Segment(0, 2 * MIB, held=[Held("a", MIB, 2 * MIB)])])


def test_a_history_is_replayed_from_its_requests_and_only_under_the_default_rules(read):
    # The file claims a segment of 100 MiB for a request that takes 42.
    history = [
        action("free_completed", 1 << 32, 30 * MIB),
        action("segment_free", 1 << 32, 30 * MIB),
        action("segment_alloc", 2 << 32, 100 * MIB),
        action("alloc", 2 << 32, 41 * MIB),
    ]
    segments = [segment(0, 12 * MIB), segment(2 << 32, 41 * MIB, -59 * MIB)]
    gpu, _ = read(segments, history)
    assert (gpu["reserved_bytes"], gpu["replayed_reserved_bytes"]) == (112 * MIB, 54 * MIB)
    others = [
        read(segments),
        read(segments, [*history, action("alloc", 3 << 32, MIB)]),
        read(segments, history, allocator_settings={"max_split_size": 128 * MIB}),
        read(segments, history, allocator_settings={"roundup_power2_divisions": {"1": 4}}),
    ]
    assert [gpu["replayed_reserved_bytes"] for gpu, _ in others] == [None] * 4


@needs_gpu_traces
@pytest.mark.parametrize(
    ("name", "peak_bytes", "reserved_bytes"),
    [
        ("cross-entropy", 1_048_584_196, 1_050_673_152),
        ("cross-entropy-liger", 262_163_464, 264_241_152),
    ],
)
def test_real_snapshots_reserve_what_the_model_does(name, peak_bytes, reserved_bytes):
    (gpu,) = stepstats.memory(GPU_TRACES / "real" / f"{name}.pickle")["allocators"]
    assert gpu["peak_bytes"] == peak_bytes
    assert gpu["reserved_bytes"] == gpu["replayed_reserved_bytes"] == reserved_bytes


@needs_gpu_traces
def test_the_shared_graph_pool_is_no_fragmentation():
    assert stepstats.summary(GPU_TRACES / "cases" / "snapshot-graph-pool.pickle")["findings"] == []


@needs_shared
@needs_gpu_traces
def test_the_model_gives_every_address_in_the_real_snapshots():
    paths = [*SHARED.glob("memsnapshot/*.pickle"), *GPU_TRACES.glob("real/*.pickle")]
    assert paths
    for path in paths:
        device = entries.decode(Source(path), [])[0]
        device.history = device.history.with_row_index("position")
        buffers, _ = _replayed(device)
        allocator = model.Allocator(pools.segments_before(device, buffers))
        for event in pools.events(device, buffers):
            if isinstance(event, Request):
                # A request that needs a new segment is the first block in it.
                address = buffers["address"][event.key]
                assert allocator.allocate(event, segment_address=address) == address
            elif isinstance(event, Free):
                allocator.free(event.key)
            else:
                allocator.release_cache()
        assert allocator.reserved_bytes == sum(each.size_bytes for each in device.segments)
