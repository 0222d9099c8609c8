"""Damage the fixtures at random. Every command must answer or raise a one-line StepstatsError.

Usage: python scripts/mutate_readers.py SECONDS [--first-seed N] [NAME ...]

It also damages archives, a recording with its log, and each runtime's raw files, which it makes
once and keeps in runs/raw. A mutation that takes too much memory or time is a fault.
"""

import argparse
import gzip
import itertools
import json
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import _raw_captures

import stepstats
from stepstats.capture import raw
from stepstats.views.text import Screen

ROOT = Path(__file__).resolve().parents[1]
TRACES, WHOLE_RUN = ROOT / "tests/fixtures/traces", ROOT / "tests/fixtures/whole-run"
FILES = sorted(path.name for path in TRACES.iterdir() if path.suffix != ".onnx")
ARCHIVES = ["tar", "gztar", "zip"]
NAMES = [*FILES, *ARCHIVES, "log", "steps", *_raw_captures.RUNTIMES]
MAX_BYTES, MAX_CPU_SECONDS = 3 << 30, 20
VALUES = [None, True, -1, 0, 2**31, 2**62, 2**63 - 1, -(2**63), 10**30, 1e308, 0.5, "", "x", [], {}]


def mutated(path, rng):
    content = path.read_bytes()
    if path.suffix == ".csv" and rng.random() < 0.7:
        return mutated_cells(content, rng)
    if path.suffix == ".json" and rng.random() < 0.7:
        # A sidecar has a document on each line.
        is_lines = content.startswith(b'{"' + raw.VERSION_KEY.encode())
        document = [json.loads(text) for text in (content.splitlines() if is_lines else [content])]
        places = [place for one in document for place in places_in(one)]
        for holder, key in rng.sample(places, min(rng.choice([1, 3, 10, 30]), len(places))):
            if isinstance(holder, dict) and rng.random() < 0.3:
                del holder[key]
            else:
                holder[key] = rng.choice(VALUES)
        return "\n".join(json.dumps(one, separators=(",", ":")) for one in document).encode()
    return mutated_bytes(content, rng)


def mutated_cells(content, rng):
    rows = [line.split(",") for line in content.decode().splitlines()]
    for row in rng.choices(rows, k=rng.choice([1, 3, 30])):
        row[rng.randrange(len(row))] = str(rng.choice([*VALUES, "nan", "inf", '"']))
    return "".join(",".join(row) + "\n" for row in rows).encode()


def mutated_bytes(content, rng, places=None):
    changed = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, length = rng.choice(places or range(len(changed))), rng.choice([1] * 8 + [0, 20])
        changed[at : at + length] = rng.randbytes(1)
    return bytes(changed)


def places_in(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def mutated_archive(kind, rng, folder):
    """Most of an archive is its files' content, so the damage goes near its members' names."""
    packing = "zip" if kind == "zip" else "tar"
    path = Path(
        shutil.make_archive(folder / "whole", packing, ROOT / "tests/fixtures/jobs", "gloo")
    )
    content = path.read_bytes()
    names = [at for at in range(len(content)) if content.startswith(b"gloo/", at)]
    near = [max(at + offset, 0) for at in names for offset in range(-46, 160)]
    content = mutated_bytes(content, rng, near)
    if kind == "gztar":
        content = gzip.compress(content, mtime=0)
        content = mutated_bytes(content, rng) if rng.random() < 0.5 else content
    path.write_bytes(content)
    return path


def damaged(name, rng, folder):
    """The path of a damaged copy of the input of that name."""
    if name in FILES:
        (folder / "mutated").write_bytes(mutated(TRACES / name, rng))
        return folder / "mutated"
    if name in ARCHIVES:
        return mutated_archive(name, rng, folder)
    source = _raw_captures.FOLDER / name if name in _raw_captures.RUNTIMES else WHOLE_RUN
    copy = shutil.copytree(source, folder / "run")
    pattern = {"log": "*.csv", "steps": "*.pb"}.get(name, "*.*")
    file = rng.choice(sorted(p for p in copy.rglob(pattern) if p.is_file() and p.stat().st_size))
    file.write_bytes(mutated(file, rng))
    return copy


def attempt(name, seed, folder):
    """Whether this mutation was read. Raises on a fault."""
    path = damaged(name, random.Random(f"{name} {seed}"), folder)
    model = TRACES / "optimised.onnx" if name == "onnxruntime.json" and seed % 2 else None
    try:
        trace = stepstats.load(path, model=model)
    except stepstats.StepstatsError as error:
        assert "\n" not in str(error)
        return False
    commands = ["history", "summary", "top", "memory", "roofline", "path", "plan", "ranks"]
    for command in commands:
        with suppress(stepstats.StepstatsError):
            answer = getattr(stepstats, command)(trace)
            json.dumps(answer, allow_nan=False)
            import_module(f"stepstats.views.{command}").show(Screen(80), answer)
    with suppress(stepstats.StepstatsError):
        stepstats.report(trace, folder / "report.html", base=trace)
    if name in FILES:
        with suppress(stepstats.StepstatsError):
            stepstats.convert(path, folder / "out", to="delimited", model=model, overwrite=True)
    return True


class TooSlow(BaseException):
    """No reader may take it for a sign of damage."""


def too_slow(*_):
    raise TooSlow


def main(seconds, first_seed, names):
    for runtime in set(names) & set(_raw_captures.RUNTIMES):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(_raw_captures.make, runtime).result()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    signal.signal(signal.SIGPROF, too_slow)
    end, tried, read, faults = time.monotonic() + seconds, 0, 0, 0
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first_seed)):
        for name in names:
            tried += 1
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
            try:
                with tempfile.TemporaryDirectory() as folder:
                    read += attempt(name, seed, Path(folder))
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # A panic in Rust is not an Exception.
                faults += 1
                frames = traceback.extract_tb(error.__traceback__)
                ours = [frame for frame in frames if "/stepstats/" in frame.filename] or frames
                where = f"{ours[-1].filename.split('/stepstats/')[-1]}:{ours[-1].lineno}"
                print(f"{name} seed {seed}: {where}: {repr(error)[:160]}", flush=True)
    print(f"{tried} mutations: {read} read, {tried - read - faults} refused, {faults} faults")
    return faults > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seconds", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("names", nargs="*", default=NAMES, help=", ".join(NAMES))
    sys.exit(main(**vars(parser.parse_intermixed_args())))
