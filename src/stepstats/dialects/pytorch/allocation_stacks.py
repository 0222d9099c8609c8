"""What the stack of an allocation in a memory snapshot says about it."""

import re
from typing import Any, NamedTuple

# One long string can be shared by any number of frames.
_MAX_TEXT = 300

_GENERATED = re.compile(r"(^|/)torch/|torchinductor|^<(?!ipython|stdin|string)")
_LIBRARY = re.compile(r"-packages/|/python3[.\d]*/|/Lib/")
_OP = re.compile(r"at::_ops::(\w+?)(?:_(?:Tensor|Scalar|dim|dtype|int|out)\w*)?::call")
# Each is matched against "file name:function". The first that any frame has gives the phase.
_PHASES = {
    "backward": r"torch::autograd::Engine::|torch/autograd/\w+\.py:(backward|grad)$",
    "setup": r"torch/nn/modules/\w+\.py:(_apply|__init__)$",
    "forward": r"torch/nn/modules/module\.py:_call_impl$|\.py:forward$"
    r"|torch/nn/functional\.py:\w*(loss|entropy)\w*$",
    "data": r"torch/utils/data/",
    "optimizer": r"torch/optim/",
}
_PHASE_PATTERNS = {phase: re.compile(pattern) for phase, pattern in _PHASES.items()}


class Origin(NamedTuple):
    line: str | None = None
    # The operator if the stack has C++ frames, else the function that `line` is in.
    maker: str | None = None
    phase: str | None = None


class _Frame(NamedTuple):
    line: str | None
    function: str
    in_library: bool
    op: str | None
    phase: str | None


class Origins:
    """Stacks and frames are shared between entries, so each object is looked at once."""

    def __init__(self) -> None:
        self._stacks: dict[int, Origin] = {}
        self._by_frames: dict[tuple[int, ...], Origin] = {}
        self._frames: dict[int, _Frame] = {}

    def of(self, stack: object) -> Origin:
        """`stack` is a list of frames, innermost first, that outlives this object."""
        if not isinstance(stack, list) or not stack:
            return Origin()
        if id(stack) not in self._stacks:
            # PyTorch gives each entry a list of its own, even for the same frames.
            if (key := tuple(map(id, stack))) not in self._by_frames:
                frames = [self._frame(frame) for frame in stack if isinstance(frame, dict)]
                self._by_frames[key] = _origin(frames)
            self._stacks[id(stack)] = self._by_frames[key]
        return self._stacks[id(stack)]

    def _frame(self, frame: dict[str, Any]) -> _Frame:
        if id(frame) not in self._frames:
            self._frames[id(frame)] = _parsed(frame)
        return self._frames[id(frame)]


def _origin(frames: list[_Frame]) -> Origin:
    placed = [frame for frame in frames if frame.line]
    # The user's own code, or failing that a library built on PyTorch.
    users = min(placed, key=lambda frame: frame.in_library, default=None)
    ops = [frame.op for frame in frames if frame.op]
    phases = {frame.phase for frame in frames}
    return Origin(
        line=users.line if users else None,
        maker=ops[-1] if ops else users.function if users else None,
        phase=next((phase for phase in _PHASES if phase in phases), None),
    )


def _parsed(frame: dict[str, Any]) -> _Frame:
    file, function, number = frame.get("filename"), frame.get("name"), frame.get("line")
    file = file[-_MAX_TEXT:].replace("\\", "/") if isinstance(file, str) else ""
    function = function[:_MAX_TEXT] if isinstance(function, str) else ""
    line = None
    # Only a folder named torch among the packages is PyTorch: environments have that name too.
    short = file.rpartition("-packages/")[2]
    is_python = file.endswith(".py") or file.startswith("<")
    if is_python and isinstance(number, int) and not _GENERATED.search(short):
        line = f"{short}:{number}"
    op, place = _OP.match(function), f"{file}:{function}"
    return _Frame(
        line=line,
        function=function,
        in_library=bool(_LIBRARY.search(file)),
        op=f"aten::{op[1]}" if op else None,
        phase=next((name for name, sign in _PHASE_PATTERNS.items() if sign.search(place)), None),
    )
