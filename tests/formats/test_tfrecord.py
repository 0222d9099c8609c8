"""TFRecord framing, against a file that TensorFlow wrote."""

import pytest
from helpers import FIXTURES

from stepstats.formats.codecs import tfrecord

EVENTS = (FIXTURES / "traces/tensorboard.tfevents").read_bytes()


def test_the_checksums_are_tensorflows():
    assert b"".join(map(tfrecord.record, tfrecord.Records([EVENTS]))) == EVENTS


@pytest.mark.parametrize("junk", [b"?", bytes(100), b"\1\0\0\0\0\0\0\0" * 9], ids=range(3))
@pytest.mark.parametrize("chunk_bytes", [1, 7, 4096])
def test_the_next_record_is_found_after_junk(junk, chunk_bytes):
    content = EVENTS + junk + EVENTS
    chunks = (content[at : at + chunk_bytes] for at in range(0, len(content), chunk_bytes))
    records = tfrecord.Records(chunks)
    assert list(records) == list(tfrecord.Records([EVENTS])) * 2
    assert (records.damaged, records.cut_short) == (1, False)
