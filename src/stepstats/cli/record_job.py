"""`stepstats record` of a command: launch it, and when it has ended, say what came of it."""

import errno
import importlib.util
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from stepstats.capture import identity, job
from stepstats.capture.plan import Plan
from stepstats.capture.triggers import Wanted
from stepstats.cli.common import tell
from stepstats.recording import command
from stepstats.recording.folder import Folder
from stepstats.recording.launcher import Launch

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NEVER_LOADED = """\
the command started no Python that loaded capture, so nothing was recorded

Capture arrives through PYTHONPATH. Python ignores that under -I, -E and -S, so leave those out. A
command that sets PYTHONPATH must add to it, as in PYTHONPATH=src:$PYTHONPATH. For a container, ssh
or sudo, run `stepstats record` on the inside, or pass PYTHONPATH on and mount {out} at the same
path."""


def run(
    words: list[str],
    out: Path,
    force: bool,
    plan: Plan,
    exit_when_done: bool,
    triggers: Wanted | None,
) -> NoReturn:
    with ExitStack() as cleanup:
        try:
            folder = Folder(out, force)
            launch = Launch(folder.path, folder.launched_ns, plan, exit_when_done, triggers)
            cleanup.enter_context(launch.installed())
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            tell(f"nothing is recorded: {out}: {error.strerror}")
            command.end_like(command.run(words, os.environ, lambda: None).status)
        ending = command.run(words, launch.environment(), _Reminder(launch, out))
        # Whatever goes wrong from here on, the raw files stay and the status is the command's.
        with suppress(KeyboardInterrupt):
            if ending.all_were_signalled:
                launch.wait_for_saving()
            launch.end_logs(ending.status)
            _explain(launch, plan, ending.status, out, words[0] == sys.executable)
            from stepstats.cli import record_results

            record_results.build_and_summarise(folder, launch.id, out, plan)
    command.end_like(ending.status)


class _Reminder:
    """Steps are built only when the job has ended, so as not to compete with it. That can be days
    after they were saved."""

    def __init__(self, launch: Launch, out: Path) -> None:
        self._launch, self._out = launch, out
        self._ticks_since_saved = 0

    def __call__(self) -> None:
        if self._ticks_since_saved > 3:
            return
        finished = [status["finished"] for status in self._launch.statuses() if status["unit"]]
        if finished and all(finished) and not self._launch.has_warned():
            self._ticks_since_saved += 1
        if self._ticks_since_saved > 3 and identity.stated_place().rank == 0:
            tell(f"the steps are saved, and the job goes on; see: stepstats summary {self._out}")


def _explain(launch: Launch, plan: Plan, status: int, out: Path, is_our_python: bool) -> None:
    """Say why there are fewer steps than were asked for, unless the job's own failure says it."""
    statuses = launch.statuses()
    if not launch.was_loaded():
        first_line, _, advice = _NEVER_LOADED.format(out=out.absolute()).partition("\n")
        tell(first_line)
        print(advice, file=sys.stderr)
    elif not statuses and (cause := launch.why_it_failed()):
        tell(f"nothing was recorded, since the job's Python could not load capture: {cause}")
    elif not statuses and is_our_python and not any(map(importlib.util.find_spec, job.RUNTIMES)):
        tell(
            "the script ran with stepstats' own Python, which has no runtime; to use yours, write "
            f"stepstats record -o {out} -- python SCRIPT"
        )
    elif status == 0 and not launch.has_warned():
        furthest = max(statuses, key=lambda status: status["seen"], default=None)
        if furthest is None or furthest["seen"] == 0:
            _tell_no_step(statuses)
        elif plan.until_oom and not any(status["ran_out"] for status in statuses):
            tell(f"none of {furthest['seen']} steps ran out of memory")
        elif not plan.until_oom and not furthest["finished"]:
            _tell_too_few(furthest["unit"], furthest["seen"], plan)
            # One call may hold the whole loop, or be no step at all.
            if furthest["seen"] == 1 and (advice := furthest["advice"].get(furthest["unit"])):
                print(f"\n{advice}", file=sys.stderr)


def _tell_no_step(statuses: list[dict[str, Any]]) -> None:
    units = (status["unit"] for status in statuses if status["unit"])
    unit = next(units, "optimizer step, module call or session run")
    tell(f"no {unit} ran on the script's main thread, so `record` found no step")
    advice = {text: None for status in statuses for text in status["advice"].values()}
    for text in advice or ["Mark a step with stepstats.Recorder instead."]:
        print(f"\n{text}", file=sys.stderr)


def _tell_too_few(unit: str, seen: int, plan: Plan) -> None:
    from stepstats.trace import units

    ran = f"the script ran only {units.count(seen, unit)}, too few to skip {plan.skip}"
    if seen > plan.skip:
        tell(f"{ran} and keep {plan.steps}; run it for longer to keep more")
    else:
        tell(
            f"{ran}, so nothing was recorded; run it for {plan.skip + (plan.steps or 1)} steps, or "
            f"pass --skip {seen - 1} --steps 1"
        )
