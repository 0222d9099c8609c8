"""The graph that a session will run, from a session that is made and dropped just before it.

A session that saves its own graph logs a warning, fails if it cannot save, and in older versions
keeps a second copy of its weights for good. So the user's session never does.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime

from ..faults import reraise_the_jobs
from . import internals, options
from .models import Outline, outline_of

# These compile the graph, which can take minutes and leaves one that cannot be saved.
_COMPILING = (
    *("Tensorrt", "NvTensorRTRTX", "MIGraphX", "OpenVINO", "Dnnl"),
    *("CoreML", "Nnapi", "QNN", "VitisAI", "CANN"),
)


def graph_for(
    session: Any, create: Callable[[Any], None], providers: Any, scratch: Path
) -> Outline | None:
    """`create` is about to be applied to `session`. None if the graph cannot be had."""
    given = internals.given_options(session) or onnxruntime.SessionOptions()
    names = [one if isinstance(one, str) else one[0] for one in providers or ()]
    # With that entry, making a session writes a file of the user's.
    if (
        any(name.startswith(_COMPILING) for name in names)
        or options.entry(given, "ep.context_enable") == "1"
    ):
        return None
    # Only the user's own object has their custom ops.
    for choose in (_own_copy, lambda given: given):
        try:
            with (
                tempfile.TemporaryDirectory(prefix="graph-", dir=scratch) as folder,
                options.changed(given, log_severity_level=options.FATAL_ONLY),
            ):
                if (chosen := choose(given)) is None:
                    continue
                saved = str(Path(folder, "optimized.onnx"))
                with options.changed(chosen, optimized_model_filepath=saved):
                    create(internals.unmade_like(session, chosen))
                return outline_of(saved)
        except Exception as error:
            reraise_the_jobs(error)
    return None


def _own_copy(given: Any) -> Any:
    copy = None if options.has_providers(given) else internals.copy_of(given)
    if copy is not None:
        options.save_weights_apart(copy)
    return copy
