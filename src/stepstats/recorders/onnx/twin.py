"""A second session like the user's, since profiling cannot be switched on for an existing one."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from stepstats.errors import StepstatsError
from stepstats.formats.onnx.events import Event
from stepstats.formats.onnx.graph import Graph, graph_of, parse_model
from stepstats.formats.onnx.profile import Context
from stepstats.formats.onnx.tensors import TensorType, dtype_of_name
from stepstats.messages._schema import onnx_pb2
from stepstats.recorders.capture import Call

FATAL_ONLY = 4
_INTEGER_ATTRIBUTE = 2
_DROPOUTS = {"Dropout", "BiasDropout", "BitmaskDropout", "BitmaskBiasDropout"}


@dataclass
class Replay:
    events: list[Event]
    context: Context
    # What ended the runs early.
    error: Exception | None


def session_of(call: Call) -> Any:
    return call.target.__self__  # type: ignore[attr-defined]


def feeds_of(call: Call) -> Mapping[str, Any]:
    for feeds in (*call.args[1:2], *call.kwargs.values()):
        if isinstance(feeds, Mapping):
            return feeds
    return {}


def replay(
    call: Call, runs: int, around_runs: AbstractContextManager[None] | None = None
) -> Replay:
    """Make the call `runs` times on a profiled twin of its session."""
    session = session_of(call)
    model, source = _model(session)
    context = context_of(call, source)
    with tempfile.TemporaryDirectory(prefix="stepstats-") as scratch:
        saved = Path(scratch, "optimized.onnx")
        twin, has_saved = _build(session, model, saved)
        error = None
        try:
            if _signature(twin) != _signature(session):
                raise StepstatsError("the model's file has changed since the session was made")
            if has_saved:
                context.graph = graph_of(parse_model(saved.read_bytes()).graph)
            context.origin_ns = twin.get_profiling_start_time_ns()
            # ONNX Runtime's own method: a subclass's, or a wrapper, would repeat its side effects.
            run = getattr(_session_base(), call.target.__name__)
            try:
                with around_runs or nullcontext():
                    for _ in range(runs):
                        run(twin, *call.args, **call.kwargs)
            except Exception as raised:
                error = raised.with_traceback(None)
        finally:
            profile = Path(twin.end_profiling())
        del twin
        return Replay(json.loads(profile.read_bytes(), strict=False), context, error)


def context_of(call: Call, source: Graph | None) -> Context:
    options = session_of(call).get_provider_options()
    return Context(
        graph=source,
        source=source,
        feeds={
            name: TensorType(dtype_of_name(value.dtype.name), value.shape)
            for name, value in feeds_of(call).items()
            if isinstance(value, np.ndarray)
        },
        device_ids={name: int(given.get("device_id", 0)) for name, given in options.items()},
    )


def source_graph(session: Any) -> Graph | None:
    return _model(session)[1]


def _session_base() -> Any:
    return onnxruntime.capi.onnxruntime_inference_collection.Session


def _model(session: Any) -> tuple[str | bytes, Graph | None]:
    """What to make the twin from, and its graph."""
    given = session._model_path or session._model_bytes
    if given is None:
        raise StepstatsError("a session from a model package cannot be made a second time")
    try:
        model = parse_model(given if isinstance(given, bytes) else Path(given).read_bytes())
    except ValueError:
        return given, None  # ONNX Runtime's own .ort format.
    changed = _prepare(model.graph, set())
    return model.SerializeToString() if changed else given, graph_of(model.graph)


def _prepare(graph: onnx_pb2.Graph, taken: set[str]) -> bool:
    """Name every node, so that events can be joined to it, and seed every dropout.

    Without a seed of its own, a training dropout would draw from the process's one generator.
    """
    changed = False
    for index, node in enumerate(graph.node):
        name = node.name or f"{node.op_type}_{index}"
        while name in taken:
            name += f"_{index}"
        taken.add(name)
        if name != node.name:
            node.name, changed = name, True
        can_train = node.op_type in _DROPOUTS and len(node.input) > 2
        if can_train and all(item.name != "seed" for item in node.attribute):
            node.attribute.add(name="seed", i=index, type=_INTEGER_ATTRIBUTE)
            changed = True
        for item in node.attribute:
            if item.HasField("g"):
                changed |= _prepare(item.g, taken)
    return changed


def _build(session: Any, model: str | bytes, saved: Path) -> tuple[Any, bool]:
    """The twin, and whether it wrote its optimised graph to `saved`."""
    # A fresh copy of the options as they were when the session was made.
    copy = session._sess.session_options
    copy.add_session_config_entry("session.save_model_format", "ONNX")
    copy.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights"
    )
    if session._model_path and isinstance(model, bytes):
        folder = str(Path(session._model_path).absolute().parent)
        copy.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
    errors = []
    # Only the user's own object has their custom ops. A graph with compiled nodes cannot be saved.
    for options in filter(None, (copy, session._sess_options_initial)):
        for path in (str(saved), ""):
            with _changed(
                options,
                enable_profiling=True,
                profile_file_prefix=str(saved.with_name("profile")),
                optimized_model_filepath=path,
                log_severity_level=FATAL_ONLY,
            ):
                try:
                    return _like(session, model, options), bool(path)
                except Exception as error:
                    errors.append(error.with_traceback(None))
    raise errors[0]


def _like(session: Any, model: str | bytes, options: Any) -> Any:
    given = session.get_provider_options()
    providers = [(name, given.get(name, {})) for name in session.get_providers()]
    return onnxruntime.InferenceSession(
        model, options, None if options.has_providers() else providers, enable_fallback=False
    )


@contextmanager
def _changed(options: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(options, name) for name in values}
    try:
        for name, value in values.items():
            setattr(options, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(options, name, value)


def _signature(session: Any) -> list[tuple[str, str]]:
    return [(value.name, value.type) for value in (*session.get_inputs(), *session.get_outputs())]
