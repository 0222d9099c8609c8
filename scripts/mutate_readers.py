"""Damage the fixtures at random. Every command must answer or raise a one-line StepstatsError.

Usage: python scripts/mutate_readers.py SECONDS [FIRST_SEED]
"""

import itertools
import json
import random
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

import stepstats
from stepstats.views import memory, summary, top
from stepstats.views.text import Screen

TRACES = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "traces"
NAMES = sorted(path.name for path in TRACES.iterdir() if path.suffix != ".onnx")
VALUES = [None, True, -1, 0, 2**31, 2**62, 2**63 - 1, -(2**63), 10**30, 1e308, 0.5, "", "x", [], {}]


def mutated(name, rng):
    content = (TRACES / name).read_bytes()
    if name.endswith(".json") and rng.random() < 0.7:
        document = json.loads(content)
        places = list(places_in(document))
        for holder, key in rng.sample(places, rng.choice([1, 3, 10, 30])):
            if isinstance(holder, dict) and rng.random() < 0.3:
                del holder[key]
            else:
                holder[key] = rng.choice(VALUES)
        return json.dumps(document).encode()
    changed = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, length = rng.randrange(len(changed)), rng.choice([1] * 8 + [0, 20])
        changed[at : at + length] = rng.randbytes(1)
    return bytes(changed)


def places_in(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def attempt(name, seed, folder):
    """Whether this mutation was read. Raises on a fault."""
    path, out = folder / "mutated", folder / "out"
    path.write_bytes(mutated(name, random.Random(f"{name} {seed}")))
    model = TRACES / "optimised.onnx" if name == "onnxruntime.json" and seed % 2 else None
    try:
        trace = stepstats.load(path, model=model)
    except stepstats.StepstatsError as error:
        assert "\n" not in str(error)
        return False
    for ask, view in (
        (stepstats.summary, summary),
        (stepstats.top, top),
        (stepstats.memory, memory),
    ):
        with suppress(stepstats.StepstatsError):
            answer = ask(trace)
            json.dumps(answer, allow_nan=False)
            view.show(Screen(80), answer)
    with suppress(stepstats.StepstatsError):
        stepstats.convert(path, out, to="delimited", model=model, overwrite=True)
    return True


def main(seconds, first_seed=0):
    end, tried, read, faults = time.monotonic() + seconds, 0, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in itertools.takewhile(
            lambda _: time.monotonic() < end, itertools.count(first_seed)
        ):
            for name in NAMES:
                tried += 1
                try:
                    read += attempt(name, seed, Path(folder))
                except KeyboardInterrupt:
                    raise
                except BaseException as error:  # A panic in Rust is not an Exception.
                    faults += 1
                    frames = traceback.extract_tb(error.__traceback__)
                    ours = [frame for frame in frames if "/stepstats/" in frame.filename] or frames
                    where = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"
                    print(f"{name} seed {seed}: {where}: {repr(error)[:160]}", flush=True)
    print(f"{tried} mutations: {read} read, {tried - read - faults} refused, {faults} faults")
    return faults > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
