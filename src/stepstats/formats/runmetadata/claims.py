"""A binary RunMetadata's rank and steps, read from its details field alone."""

from itertools import takewhile

from stepstats.formats.codecs import wire
from stepstats.formats.runmetadata.details import FORMAT_VERSION
from stepstats.formats.runmetadata.encodings import DETAILS_FIELD, is_one_binary_message
from stepstats.formats.source import Claim, ClaimedStep, Source
from stepstats.messages._schema.details_pb2 import Details


def claim(source: Source) -> Claim | None:
    if source.gzipped or not is_one_binary_message(source.head):
        return None
    header = header_of(wire.mapped(source.path))
    if not header.steps or not 0 < header.format_version <= FORMAT_VERSION:
        return None
    steps = [
        ClaimedStep(one.step, (one.start_ns, one.end_ns) if one.HasField("end_ns") else None)
        for one in header.steps
    ]
    return Claim(header.rank, steps)


def header_of(payload: bytes) -> Details:
    """The details without their tables."""
    header = Details()
    for tag, start, end in wire.spans(payload, 0, len(payload)):
        if tag >> 3 == DETAILS_FIELD:
            # Fields are written in the order of their numbers, and the tables come after these.
            fields = wire.spans(payload, start, end)
            early = takewhile(lambda span: span[0] >> 3 < Details.OPS_FIELD_NUMBER, fields)
            header_end = max((span[2] for span in early), default=start)
            header.MergeFromString(payload[start:header_end])
    return header
