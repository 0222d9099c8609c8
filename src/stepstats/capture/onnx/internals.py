"""Every use of ONNX Runtime's private names, which are the same from version 1.12 on."""

from collections.abc import Callable, Mapping
from typing import Any

import onnxruntime

from .models import Model, empty_model

# The method that makes the native session. `set_providers` and a provider's failure call it again.
CREATE = "_create_inference_session"


def model_of(session: Any) -> Model | None:
    """None for a session from a model package."""
    model: Model | None = session._model_path or session._model_bytes
    return model


def takes_options_from_model(session: Any) -> bool:
    return bool(session._read_config_from_model)


def native(session: Any) -> Any:
    """The object that holds the weights and the profiler."""
    return session._sess


def plain_method(name: str) -> Callable[..., Any]:
    """ONNX Runtime's own. A subclass's, or a wrapper, would repeat its side effects."""
    base = onnxruntime.capi.onnxruntime_inference_collection.Session
    method: Callable[..., Any] = getattr(base, name)
    return method


def given_options(session: Any) -> Any:
    """The user's own SessionOptions, or None."""
    return session._sess_options_initial


def set_options(session: Any, options: Any) -> None:
    """Before the session is made, those that it will use. Afterwards, those that it shows."""
    session._sess_options = options


def unmade_like(session: Any, options: Any) -> Any:
    """For a session that is about to be made, another in the same state."""
    other = object.__new__(onnxruntime.InferenceSession)
    vars(other).update(vars(session))
    set_options(other, options)
    return other


def options_as_made(native_session: Any) -> Any:
    """A copy that lacks custom ops, or None. Old versions give no copy, and crash if it is used."""
    copy = native_session.session_options
    return None if copy is native_session.session_options else copy


def copy_of(options: Any) -> Any:
    """As `options_as_made`. Only a session can copy options, so this begins to make one."""
    return options_as_made(load_only(empty_model(), options))


def load_only(model: Model, options: Any) -> Any:
    """A native session that has read its model, and has neither optimised it nor any provider."""
    binding = onnxruntime.capi._pybind_state
    return binding.InferenceSession(options, model, isinstance(model, str), False)


def run_unchecked(session: Any, feeds: Mapping[str, Any], run_options: Any) -> None:
    session._sess.run([value.name for value in session.get_outputs()], feeds, run_options)
