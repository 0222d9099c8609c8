"""A recording's step files, read as one batch."""

from collections.abc import Sequence

from google.protobuf.message import DecodeError

from stepstats.errors import StepstatsError
from stepstats.formats import folders, output, readers
from stepstats.formats.codecs import wire
from stepstats.formats.runmetadata import claims
from stepstats.formats.runmetadata import read as runmetadata
from stepstats.formats.source import Source
from stepstats.messages._schema.details_pb2 import Details
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY


def together(sources: Sequence[Source]) -> Trace | None:
    """None unless all are sound steps of one job. Reading each alone then says what is wrong."""
    try:
        if not runmetadata.are_distinct_steps(map(_header, sources)):
            return None
        trace = runmetadata.of_distinct_steps(source.read() for source in sources)
        filled = trace.ops.select(STEP_KEY).n_unique() >= len(trace.steps)
        return trace if filled and folders.is_one_job(trace) else None
    except (StepstatsError, DecodeError, OSError, *readers.MALFORMED):
        return None


def _header(source: Source) -> Details:
    if source.gzipped or output.rank_of_step_file(source.path) is None:
        return Details()
    return claims.header_of(wire.mapped(source.path))
