"""TensorFlow's device names, and the pseudo-devices that it makes of a GPU's streams."""

import re
from typing import NamedTuple

_TASK = re.compile(r"/job:([^/]+)(?:/replica:(\d+))?(?:/task:(\d+))?")
_DEVICE = re.compile(r"/?(?:device:)?(\w+):(\d+)(?: \(.*?\))?(?:/(.*))?")
_STREAM = re.compile(r"(?:context#\d+/)?stream[:#](\d+)(.*)")


class Lane(NamedTuple):
    # A prefix for device names: "" in a local session, else like "/job:worker/task:1/".
    task: str
    device: str
    # executor, host, stream, all (copies of the streams), memcpy, sync or unclassified
    role: str
    name: str | None = None
    kind: str | None = None


def model(device_name: str) -> str | None:
    """ "Tesla K80" for "/gpu:0 (Tesla K80)/context#0/stream#1"."""
    match = re.search(r":\d+ \((.*?)\)", device_name)
    return match[1] if match else None


def parse(device_name: str) -> Lane:
    task, rest = "", device_name
    if match := _TASK.match(device_name):
        job, replica, index = match[1], match[2] or "0", match[3] or "0"
        rest = device_name[match.end() :]
        if job != "localhost":
            task = f"/job:{job}{'' if replica == '0' else f'/replica:{replica}'}/task:{index}/"
    if rest.startswith("/host:"):
        return Lane(task, f"{task}CPU:0", "host")
    match = _DEVICE.fullmatch(rest)
    if not match:
        return Lane(task, f"{task}CPU:0", "executor")
    device, suffix = f"{task}{match[1].upper()}:{match[2]}", match[3]
    if suffix is None:
        return Lane(task, device, "executor")
    if stream := _STREAM.fullmatch(suffix):
        tag = stream[2].lower()
        kind = "copy" if "memcpy" in tag else "memset" if "memset" in tag else None
        return Lane(task, device, "stream", f"stream {stream[1]}", kind)
    if suffix == "stream:all":
        return Lane(task, device, "all", "all streams")
    if suffix.startswith("memcpy"):
        return Lane(task, device, "memcpy", "memcpy", "copy")
    if suffix == "sync":
        return Lane(task, device, "sync", "sync", "wait")
    return Lane(task, device, "unclassified")
