"""`stepstats record model.onnx`: running a model with no script."""

import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepstats.capture import identity, raw
from stepstats.capture.patches import Patches
from stepstats.capture.plan import Plan
from stepstats.capture.steps import Steps
from stepstats.capture.window import Call, Step, Window
from stepstats.dialects.onnx.tensors import dtype_of_name
from stepstats.errors import StepstatsError
from stepstats.recording.folder import Folder

# Below the size of any real vocabulary, and enough not to read one row over and over.
_TOKEN_IDS = 100


class Outcome(NamedTuple):
    # The id that the raw files carry.
    launch: str
    # The runtime's message, if a step ran out of memory.
    error: str | None


def record_model(
    path: Path,
    folder: Folder,
    plan: Plan,
    dims: dict[str, int],
    inputs: Path | None,
    warn: Callable[[str], None],
) -> Outcome:
    """Run the model, and leave raw files in `folder` as a job does.

    Inputs that are not in the file are made from the model's signature.
    """
    given = _read_arrays(inputs) if inputs else {}
    try:
        import onnxruntime  # noqa: F401
    except ImportError:
        raise StepstatsError(
            "recording a model needs onnxruntime in the environment of stepstats; under pipx, "
            "run `pipx inject stepstats onnxruntime`"
        ) from None
    from stepstats.capture.onnx import boundaries, profiles
    from stepstats.capture.onnx.window import OnnxWindow

    launch = identity.new_id()
    run = identity.describe_process(folder.launched_ns)
    run |= {"script": path.name, "unit": boundaries.UNIT, "launch": launch}
    failed: list[Step] = []

    def save(window: Window, kept: list[Step], _: BaseException | None) -> None:
        raw.write(folder.path, window, kept, run, identity.stated_place())
        failed.extend(step for step in kept if step.error)

    steps, patches = Steps(plan, save, warn, one_step=False), Patches()
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="stepstats-"))
        cleanup.callback(patches.undo)
        cleanup.callback(steps.close)
        profiles.install(patches, Path(scratch), warn, lambda: True)
        session = _open(path)
        feeds = make_feeds(session, dims, given)
        try:
            for _ in range(plan.skip + (plan.steps or 1)):
                steps.run(lambda: OnnxWindow, Call(session.run, (None, feeds), {}))
        except Exception as error:
            if failed:
                return Outcome(launch, failed[0].error)
            if not _is_from_runtime(error):
                raise
            made = "" if feeds.keys() <= given.keys() else "; pass real ones with --inputs FILE.npz"
            raise StepstatsError(f"{path} failed on its inputs: {_reason(error)}{made}") from None
    return Outcome(launch, None)


def make_feeds(
    session: Any, dims: dict[str, int], given: dict[str, NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    wanted = {value.name: value for value in session.get_inputs()}
    optional = {value.name: value for value in session.get_overridable_initializers()}
    if unknown := sorted(given.keys() - wanted.keys() - optional.keys()):
        raise StepstatsError(f"the model has no input {unknown[0]!r}; it has {_list(wanted)}")
    shapes = {name: _named_shape(value) for name, value in (wanted | optional).items()}
    symbols = dict.fromkeys(d for name in wanted for d in shapes[name] if isinstance(d, str))
    for name, size in dims.items():
        if name not in symbols:
            raise StepstatsError(f"the model has no dimension {name!r}; it has {_list(symbols)}")
        if size < 0:
            raise StepstatsError(f"--dim {name}={size}: a size cannot be negative")
    sizes = dict(dims)
    for name, array in given.items():
        _check(name, array, (wanted | optional)[name].type, shapes[name])
        for dim, size in zip(shapes[name], array.shape, strict=False):
            if isinstance(dim, str) and sizes.setdefault(dim, size) != size and dim in dims:
                raise StepstatsError(f"--dim {dim}={dims[dim]}, but it is {size} in {name!r}")
    to_make = [
        name
        for name, value in wanted.items()
        if name not in given and not value.type.startswith("optional")
    ]
    needed = (d for name in to_make for d in shapes[name] if isinstance(d, str) and d not in sizes)
    if missing := dict.fromkeys(needed):
        flags = " ".join(f"--dim {_quoted(f'{name}=N')}" for name in missing)
        raise StepstatsError(f"the model has sizes that are not fixed: pass {flags}")
    random = np.random.default_rng(0)
    feeds = dict(given)
    for name in to_make:
        shape = [sizes[dim] if isinstance(dim, str) else dim for dim in shapes[name]]
        try:
            feeds[name] = _made_up(name, wanted[name].type, shape, random)
        except (MemoryError, ValueError):
            raise StepstatsError(f"input {name!r} of shape {shape} is too large to make") from None
    return feeds


def _open(path: Path) -> Any:
    import onnxruntime

    from stepstats.capture.onnx.options import FATAL_ONLY

    if not path.is_file():
        raise StepstatsError(f"{path}: no such model")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY  # Errors come as exceptions too.
    # Azure's provider calls a remote service, and runs nothing here.
    providers = [p for p in onnxruntime.get_available_providers() if p != "AzureExecutionProvider"]
    try:
        return onnxruntime.InferenceSession(str(path), options, providers)
    except Exception as error:
        raise StepstatsError(f"{path}: ONNX Runtime cannot load it: {_reason(error)}") from None


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file:
            if zipfile.is_zipfile(file):
                file.seek(0)
                arrays = dict(np.load(file, allow_pickle=False))
                if arrays and all(isinstance(array, np.ndarray) for array in arrays.values()):
                    return arrays
    except OSError as error:
        raise StepstatsError(f"{path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise StepstatsError(f"{path}: cannot read its arrays: {_reason(error)}") from None
    raise StepstatsError(f"{path}: not a file of arrays from numpy.savez")


def _named_shape(value: Any) -> list[int | str]:
    """A size that is neither fixed nor named is called after its input and axis, as in 'x:0'."""
    return [
        f"{value.name}:{axis}" if dim in (None, "", "?") else dim
        for axis, dim in enumerate(value.shape)
    ]


def _dtype(type_name: str) -> str | None:
    match = re.fullmatch(r"tensor\((\w+)\)", type_name)
    return dtype_of_name(match[1]) if match else None


def _check(name: str, array: NDArray[Any], type_name: str, shape: list[int | str]) -> None:
    found = "string" if array.dtype.kind in "SU" else array.dtype.name
    if (dtype := _dtype(type_name)) and found != dtype:
        raise StepstatsError(f"input {name!r} is {found}, but the model takes {dtype}")
    fixed = (d == n for d, n in zip(shape, array.shape, strict=False) if isinstance(d, int))
    # An empty shape may be one that the model does not state.
    if shape and (len(shape) != array.ndim or not all(fixed)):
        raise StepstatsError(
            f"input {name!r} has shape {list(array.shape)}, but the model takes {shape}"
        )


def _made_up(
    name: str, type_name: str, shape: list[int], random: np.random.Generator
) -> NDArray[Any]:
    dtype, lower = _dtype(type_name), name.lower()
    if dtype is None or not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", dtype):
        raise StepstatsError(
            f"cannot make up input {name!r}, a {type_name}: pass --inputs FILE.npz"
        )
    values: Any
    if "mask" in lower:
        values = np.ones(shape)
    elif dtype.startswith("float"):
        values = random.standard_normal(shape, np.float32)
    elif dtype == "bool" or re.search("type|segment", lower):
        values = np.zeros(shape)
    elif "position" in lower and shape:
        values = np.broadcast_to(np.arange(shape[-1]), shape)
    elif dtype.endswith("int8") or re.search("input_ids|token", lower):
        values = random.integers(_TOKEN_IDS, size=shape)
    else:
        values = np.ones(shape)  # Valid as a count, a divisor and nearly any index.
    return np.array(values, dtype, order="C")


def _is_from_runtime(error: Exception) -> bool:
    return type(error).__module__.startswith("onnxruntime") or isinstance(error, RuntimeError)


def _reason(error: Exception) -> str:
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))


def _list(names: dict[str, Any]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _quoted(argument: str) -> str:
    return argument if re.fullmatch(r"[\w:=./-]+", argument) else repr(argument)
