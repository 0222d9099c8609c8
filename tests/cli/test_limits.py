"""Files past the limits are refused within a memory cap that their content would break."""

import gzip
import resource

import pytest
from helpers import stepstats_process

import stepstats
from stepstats.formats.codecs import wire

EVENT = b'{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": 1, "dur": 2, "args": {"a": %b}}'
START = b'{"traceEvents": [' + EVENT % b"0" + b","
NODES = wire.field(1, wire.field(1, wire.field(1, b"/cpu:0")))
BOMBS = {
    "zeros": (b"", b"\0", "not a trace"),
    "events": (START, EVENT % b"0" + b",", "200 times"),
    "endless event": (START + b'{"ph": "X", "name": "', b"a", "an event is longer"),
    "endless metadata": (b'{"deviceProperties": "', b"a", "limit"),
    "nesting": (START + b'{"ph": "X", "x": ', b"[", "500 levels"),
    "RunMetadata": (b"", NODES, "200 times"),
    "XSpace": (b"", wire.field(1, wire.field(2, b"/host:CPU")), "200 times"),
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))


@pytest.mark.parametrize(("start", "unit", "cause"), BOMBS.values(), ids=BOMBS)
@pytest.mark.exhaustive
def test_eight_gibibytes_of_it_are_refused(tmp_path, start, unit, cause):
    member = gzip.compress(unit * ((8 << 20) // len(unit)))
    (tmp_path / "x").write_bytes(gzip.compress(start) + member * 1024)
    done = stepstats_process("summary", tmp_path / "x", preexec_fn=cap)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and cause in line


@pytest.mark.parametrize("after", [b"", b"," + EVENT % b'"[[[\\""'], ids=["last", "in a batch"])
def test_the_limit_on_nesting_is_exact(tmp_path, after):
    def load(levels):
        lists = levels - 2  # The event and its arguments are two.
        deep = EVENT % (b"[" * lists + b"]" * lists)
        (tmp_path / "x").write_bytes(START + deep + after + b"]}")
        return stepstats.load(tmp_path / "x")

    assert not load(500).warnings
    with pytest.raises(stepstats.StepstatsError, match="500 levels"):
        load(501)
