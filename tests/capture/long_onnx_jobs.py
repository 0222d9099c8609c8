"""ONNX Runtime jobs that go on after their first window. See tests/long_jobs.py."""

import os
import resource
import signal
import threading
import time
from pathlib import Path

import numpy as np
import onnxruntime
from long_jobs import main, with_options
from onnx_models import mlp

from stepstats.capture.log_format import is_being_written

MODEL = mlp().SerializeToString()


def run(session, rows):
    return float(session.run(None, {"x": np.ones((rows, 16), "f")})[0].sum())


@with_options(every=20)
def serving():
    """It is idle for a while before run 10."""
    session, results = onnxruntime.InferenceSession(MODEL), []
    for number in range(30):
        time.sleep(0.5 * (number == 10))
        results.append(run(session, number + 1))
    return results


def on_threads():
    session = onnxruntime.InferenceSession(MODEL)
    threads = [
        threading.Thread(target=lambda: [run(session, 2) for _ in range(100)]) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def killed():
    """Its child outlives it for a moment, and must not make the log look alive."""
    session = onnxruntime.InferenceSession(MODEL)
    for _ in range(50):
        run(session, 2)
    (log,) = Path("out").glob("history-*")
    print(str(is_being_written(log)).lower(), flush=True)
    if os.fork() == 0:
        time.sleep(2)
        os._exit(0)
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)


def many_runs(count=2000):
    """They take microseconds each, so their rows are held back and written together."""
    session, feeds = onnxruntime.InferenceSession(MODEL), {"x": np.ones((1, 16), "f")}
    for _ in range(count):
        session.run(None, feeds)
    return session


def killed_while_hanging():
    many_runs()
    if os.fork() == 0:
        os._exit(0)
    time.sleep(1.5)
    os.kill(os.getpid(), signal.SIGKILL)


def filling_the_disk_while_idle():
    session = many_runs()
    (log,) = Path("out").glob("history-*")
    resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 30,) * 2)
    for _ in range(3):
        for _ in range(10):
            run(session, 1)
        time.sleep(0.3)


main("onnxruntime", globals())
