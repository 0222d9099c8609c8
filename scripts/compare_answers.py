"""List the answers that differ between two source trees, on every trace under a folder.

Usage: python scripts/compare_answers.py OLD_SRC NEW_SRC FOLDER [--together GLOB] [--cache DIR]

Each tree answers in one process of its own, through the public functions. A key that only the new
tree gives is no difference. The exit status is 1 if anything else differs.
"""

import argparse
import base64
import gzip
import hashlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

GROUPINGS = ["op", "node", "module", "phase", "line", "kernel"]
DIFF_GROUPINGS = ["module", "op", "node", "kind"]
PATH_ROWS = 500
QUERIES = {
    "steps": "SELECT rank, step, start_ns, end_ns, previous_end_ns FROM steps ORDER BY 1, 2",
    "ops": "SELECT kind, device, phase, count(*) AS ops, sum(self_ns) AS self_ns FROM ops "
    "GROUP BY kind, device, phase ORDER BY 1, 2, 3",
    "allocations": "SELECT step, allocator, category, count(*) AS buffers, sum(bytes) AS bytes "
    "FROM allocations GROUP BY step, allocator, category ORDER BY 1, 2, 3",
}
SHOWN_PER_ANSWER = 3


def main():
    if sys.argv[1:2] == ["--answer"]:
        return write_answers(json.load(sys.stdin))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("old", type=Path, help="the folder that holds the old stepstats package")
    parser.add_argument("new", type=Path, help="the folder that holds the new one")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", metavar="GLOB", help="only files of such a name")
    parser.add_argument(
        "--together",
        action="append",
        default=[],
        metavar="GLOB",
        help="also read the files of such a name as one folder, as for the ranks of a job",
    )
    parser.add_argument("--cache", type=Path, help="keep answers here, to reuse the old tree's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        return compare(arguments, (arguments.cache or Path(temporary)).resolve())


def compare(arguments, cache):
    folder = arguments.folder.resolve()
    files = sorted(path for path in folder.rglob(arguments.only) if path.is_file())
    traces = {str(path.relative_to(folder)): path for path in files}
    for pattern in arguments.together:
        traces[pattern] = gathered(sorted(folder.rglob(pattern)), cache)
    if not traces:
        sys.exit(f"there are no such files in {folder}")
    old, new = (answer_files(tree, traces, cache) for tree in (arguments.old, arguments.new))
    compared = differing = 0
    for name in traces:
        before, after = (
            json.loads(gzip.decompress(side[name].read_bytes())) for side in (old, new)
        )
        for question, answer in before.items():
            found = list(differences(answer, after.get(question), question))
            compared, differing = compared + 1, differing + bool(found)
            for line in found[:SHOWN_PER_ANSWER]:
                print(f"{name}: {line}")
            if more := found[SHOWN_PER_ANSWER:]:
                print(f"{name}: {question}: and {len(more):,} more")
    print(f"{differing} of {compared} answers differ, on {len(traces)} inputs")
    return int(differing > 0)


def gathered(files, cache):
    """A folder with copies of `files`. Its path is the same each time, since warnings name it."""
    folder = cache / fingerprint(files)
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        if not (folder / file.name).exists():
            shutil.copy(file, folder)
    return folder


def fingerprint(paths):
    content = b"".join(os.fsencode(p) + (p.read_bytes() if p.is_file() else b"") for p in paths)
    return hashlib.sha256(content).hexdigest()[:16]


def answer_files(tree, traces, cache):
    """The file with `tree`'s answers for each trace. Only those not yet in `cache` are made."""
    tree = tree.resolve()
    if not (tree / "stepstats").is_dir():
        sys.exit(f"{tree} has no stepstats package")
    folder = cache / fingerprint([Path(__file__).resolve(), *sorted(tree.rglob("*.py"))])
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: folder / f"{fingerprint([path])}.json.gz" for name, path in traces.items()}
    wanted = {str(traces[name]): str(file) for name, file in files.items() if not file.exists()}
    if wanted:
        subprocess.run(
            [sys.executable, __file__, "--answer"],
            input=json.dumps(wanted).encode(),
            env=os.environ | {"PYTHONPATH": str(tree)},
            check=True,
        )
    return files


def write_answers(wanted):
    for trace, out in wanted.items():
        packed = gzip.compress(json.dumps(answers(trace)).encode(), compresslevel=1)
        partly = Path(f"{out}.part")
        partly.write_bytes(packed)
        partly.replace(out)


def answers(path):
    import stepstats

    trace = attempt(partial(stepstats.load, path))
    if isinstance(trace, dict):
        return {"load": trace}
    some_ops = trace.ops["op"].drop_nulls().mode().sort().head(1)
    questions = {
        "summary": partial(stepstats.summary, trace),
        **{f"top --by {by}": partial(stepstats.top, trace, by) for by in GROUPINGS},
        "memory": partial(stepstats.memory, trace),
        "path": partial(stepstats.path, trace, limit=PATH_ROWS),
        "whatif": partial(stepstats.whatif, trace, {"*": 1.5} | dict.fromkeys(some_ops, 4)),
        "ranks": partial(stepstats.ranks, path if Path(path).is_dir() else trace),
        **{
            f"diff --by {by}": partial(stepstats.diff, trace, trace, by=by) for by in DIFF_GROUPINGS
        },
        **{f"query {name}": partial(stepstats.query, trace, sql) for name, sql in QUERIES.items()},
        "report": partial(report_data, stepstats.report, trace),
    }
    return {question: attempt(ask) for question, ask in questions.items()}


def attempt(ask):
    """A refusal or a crash is an answer too, and is compared like any other."""
    try:
        return ask()
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def report_data(report, trace):
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        report(trace, page)
        packed = re.search('<script id="data"[^>]*>([^<]*)', page.read_text("utf-8"))[1]
    # Its summary is compared by itself.
    return json.loads(gzip.decompress(base64.b64decode(packed))) | {"summary": None}


def differences(old, new, place):
    """A line for each value of `old` that `new` lacks or gives otherwise."""
    if isinstance(old, dict) and isinstance(new, dict) and ("error" in old) == ("error" in new):
        for key, value in old.items():
            if key in new:
                yield from differences(value, new[key], f"{place}.{key}")
            else:
                yield f"{place}.{key} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif isinstance(old, float) and isinstance(new, float):
        # Floats are summed in an order that varies from run to run.
        if not math.isclose(old, new, rel_tol=1e-9, abs_tol=1e-12):
            yield f"{place}: {old} -> {new}"
    elif old != new or type(old) is not type(new):
        yield f"{place}: {json.dumps(old):.200} -> {json.dumps(new):.200}"


if __name__ == "__main__":
    sys.exit(main())
