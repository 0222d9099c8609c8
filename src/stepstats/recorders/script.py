"""Running a user's script as Python would, with its steps recorded."""

import importlib.util
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

from stepstats.errors import StepstatsError
from stepstats.recorders.faults import faults_as_warnings
from stepstats.recorders.hooks import ImportWatcher, Steps


def check(script: str, as_module: bool) -> None:
    """Refuse a script that does not exist, and set `sys.path` as Python would for it."""
    sys.path[0] = str(Path.cwd() if as_module else Path(script).resolve().parent)
    if as_module:
        # Only the top package: finding anything below it would run its imports.
        if not script or script[0] == "." or not importlib.util.find_spec(script.split(".")[0]):
            raise StepstatsError(f"{script}: no such module")
    elif not Path(script).is_file():
        hint = "; name the script without `python`" if script.startswith("python") else ""
        raise StepstatsError(f"{script}: no such script{hint}")


def run(script: str, arguments: list[str], as_module: bool, steps: Steps) -> int:
    """Run the script in this process, as `__main__`, and return its exit status."""
    _hook_runtimes(steps)
    sys.argv = [script, *arguments]
    try:
        if as_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            _run_file(Path(script).absolute())
    except SystemExit as request:
        steps.close()
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        steps.close(error)
        _print_as_python_would(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    steps.close()
    return 0


def _run_file(path: Path) -> None:
    # Unlike runpy's, this __main__ stays in place for threads and exit handlers.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _print_as_python_would(error: BaseException) -> None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)


def _rehearse() -> None:
    """Load what a report needs now, before the script has used the memory up."""
    from stepstats.recorders import shortage

    shortage.rehearse()


def _hook_runtimes(steps: Steps) -> None:
    watcher = ImportWatcher()

    @contextmanager
    def pytorch() -> Iterator[None]:
        yield
        with faults_as_warnings("PyTorch steps are not recorded"):
            from stepstats.recorders.pytorch.boundaries import Boundaries

            watcher.around("torch._dynamo", Boundaries(steps).out_of_sight)
            _rehearse()

    def hooked(runtime: str) -> Iterator[None]:
        yield
        with faults_as_warnings(f"{runtime} steps are not recorded"):
            import_module(f"stepstats.recorders.{runtime}.boundaries").hook(steps)
            _rehearse()

    watcher.around("torch", pytorch)
    for module, runtime in (("tensorflow", "tensorflow"), ("onnxruntime", "onnx"), ("jax", "jax")):
        watcher.around(module, partial(contextmanager(hooked), runtime))
