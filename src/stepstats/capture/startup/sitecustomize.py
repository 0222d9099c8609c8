"""Every Python that `stepstats record` starts runs this, from a folder on its PYTHONPATH.

It runs the user's own sitecustomize, and loads capture only once a runtime is imported. Any Python
3 can parse it, since a job may start helpers that are older than capture needs.
"""

import os
import sys

FOLDER = os.path.dirname(os.path.abspath(__file__))
PACKAGE = "stepstats_capture"
RUNTIMES = ("torch", "tensorflow", "onnxruntime", "jax")


class ImportWatcher:
    """Has capture around the first import of each module that it cares about."""

    def __init__(self) -> None:
        self.job = None
        self.awaited = set(RUNTIMES)

    def find_spec(self, name, path=None, target=None):
        if name not in self.awaited and name not in getattr(self.job, "import_contexts", ()):
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        spec = next(filter(None, found), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        # A script may look a module up without importing it, so nothing happens until it runs.
        def exec_module(module):
            loader.exec_module = execute
            if module.__name__ != name or not self.load_capture():
                return execute(module)
            self.awaited.discard(name)
            with self.job.importing(name):
                return execute(module)

        loader.exec_module = exec_module
        return spec

    def load_capture(self) -> bool:
        if self.job is None and self.awaited:
            try:
                self.job = load_job()
            except Exception as error:
                self.awaited.clear()
                leave_note("failed", "{}: {}".format(type(error).__name__, error))
        return self.job is not None


def load_job():
    if sys.version_info < (3, 10):
        raise RuntimeError("it needs Python 3.10 or later, not " + sys.version.split()[0])
    from importlib import import_module, util

    start = os.path.join(FOLDER, PACKAGE, "__init__.py")
    sys.modules[PACKAGE] = util.module_from_spec(util.spec_from_file_location(PACKAGE, start))
    return import_module(PACKAGE + ".job").Job(FOLDER)


def leave_note(name: str, text: str = "") -> None:
    """For the launcher to read when the job has ended."""
    try:
        with open(os.path.join(FOLDER, name), "w") as note:
            note.write(text)
    except OSError:
        pass


def start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    leave_note("loaded")
    watcher = ImportWatcher()
    sys.meta_path.insert(0, watcher)
    # A .pth file may have imported a runtime already.
    for name in RUNTIMES:
        if name in sys.modules and watcher.load_capture():
            watcher.awaited.discard(name)
            with watcher.job.importing(name):
                pass


start()
# With our folder off the path, this finds the user's own. If there is none, `site` ignores the
# ImportError, just as it would have.
ours = sys.modules.pop("sitecustomize")
import sitecustomize  # noqa: E402, F401
