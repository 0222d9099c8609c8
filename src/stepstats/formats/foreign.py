"""Other profilers' files that stepstats knows and does not read, and what to record instead."""

import re
import shlex
from pathlib import Path

from stepstats.formats.codecs import database
from stepstats.formats.source import NotATraceError, Source, UnknownProducerError

_NSIGHT_REPORT = b"NVIDIA Tegra Profiler Report"
_ROCPROF = (
    "output of rocprof, which stepstats does not read; run the job under `stepstats record` or "
    "PyTorch's profiler, which also record ROCm kernels"
)
_CHAKRA = (
    "a Chakra execution trace, which describes a graph of ops for replay and is not read; run the "
    "job under `stepstats record`, or open the export of PyTorch's profiler that goes with it"
)
_PPROF = (
    "a pprof profile, such as JAX's device memory profile, which has totals by call stack and no "
    "timeline; run the job under `stepstats record`, or open the .xplane.pb of jax.profiler.trace"
)
_SIGNS = [
    # The first line of a CSV file, from each version of the tool.
    (
        rb'\A[^\n]{0,200}("?KernelName"?,"?gpu-id|Dispatch_ID"?,"?GPU_ID|Agent_Id"?,"?Queue_Id)',
        _ROCPROF,
    ),
    (
        rb'\A[^\n]{0,20}(Domain"?,"?Function"?,"?Process_Id|Name"?,"?Calls"?,"?TotalDurationNs)',
        _ROCPROF,
    ),
    (rb'(?s)\A\s*[{\[].*("rocprofiler-sdk-tool"|"CPU (HIP|HSA) API"|"BeginNs"\s*:)', _ROCPROF),
    (rb"(?s)\A\n.*rocprof", _ROCPROF),  # Its Perfetto file
    (rb"\A[^\[]{0,200}\d-chakra\.\d|\[pytorch\|profiler\|execution_(trace|graph)\|", _CHAKRA),
    # As protobuf, its first message may hold only the schema's version.
    (rb"(?s)\A.{1,2}\n\x05[01]\.\d\.\d", _CHAKRA),
    # It begins with its types of sample, each a pair of places in its table of strings.
    (rb"(?s)\A(\n\x04\x08.\x10.)+[\x12\x1a\x22\x2a\x32]", _PPROF),
]


def refusal(source: Source) -> NotATraceError | None:
    """In a folder, such a file is passed over unless the folder has no trace."""
    if source.head.startswith(_NSIGHT_REPORT) or source.path.suffix in (".nsys-rep", ".qdrep"):
        # The file may be inside an archive, so the command has only its name.
        name = Path(source.path.name.removesuffix(".gz"))
        names = shlex.join(["-o", f"{name.stem}.sqlite", name.name])
        cause = f"an Nsight Systems report; export it with `nsys export --type sqlite {names}`"
        return UnknownProducerError(f"{source.path}: {cause}, and open that")
    if database.is_database(source):
        with database.opened(source) as opened:
            return of_database(source, opened.tables)
    for sign, cause in _SIGNS:
        if re.search(sign, source.head):
            return UnknownProducerError(f"{source.path}: {cause}")
    return None


def of_database(source: Source, tables: set[str]) -> NotATraceError:
    if any(name.startswith("rocpd_") for name in tables) or {"A", "B"} <= tables:
        return UnknownProducerError(f"{source.path}: {_ROCPROF}")
    return NotATraceError(f"{source.path}: an SQLite database, but not from Nsight Systems")
