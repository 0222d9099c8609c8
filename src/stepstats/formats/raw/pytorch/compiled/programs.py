"""One of Inductor's compiled graphs, and how its calls line up with the profiler's events."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby

from stepstats.dialects.pytorch.inductor import origins
from stepstats.dialects.pytorch.inductor.fusion import Fusion
from stepstats.dialects.pytorch.inductor.graph import Graph, Node, parse
from stepstats.dialects.pytorch.inductor.wrapper import Call, Wrapper


class Program:
    """Its properties raise ValueError if the text is not as expected."""

    def __init__(self, graph_text: str, wrapper_text: str) -> None:
        self._graph_text, self._wrapper_text = graph_text, wrapper_text

    @cached_property
    def graph(self) -> Graph:
        return parse(self._graph_text)

    @cached_property
    def wrapper(self) -> Wrapper:
        return Wrapper(self._wrapper_text)

    @cached_property
    def fusion(self) -> Fusion:
        return Fusion(self.graph, self.wrapper)

    @cached_property
    def _telling(self) -> tuple[set[Node], set[Node]]:
        return origins.gradients(self.graph), origins.variable(self.graph)

    @property
    def is_backward(self) -> bool:
        return bool(self._telling[0])

    def deciding(self, nodes: Iterable[Node]) -> list[Node]:
        """Those that say whose work some nodes are. Constants are made, and forward work is
        redone, for the sake of the others."""
        computed = [node for node in nodes if node.op != "placeholder"]
        choices = ([node for node in computed if node in kind] for kind in self._telling)
        return next(filter(None, choices), computed)

    def makes(self, events: list[str]) -> bool:
        """Whether a run of it would have just these events inside it."""
        return Counter(filter(None, (call.event for call in self.wrapper.calls))) == Counter(events)

    def matched(self, events: list[str]) -> dict[Call, int]:
        """For each call that has one, its place among the events directly inside one run."""
        places: dict[str, list[int]] = defaultdict(list)
        kernels = {call.name for call in self.wrapper.calls if not call.event}
        for place, name in enumerate(events):
            # If kernels in C++ are asked for events, those have the graph's number in front.
            bare = name.split("_", 2)[-1]
            places[bare if bare in kernels else name].append(place)
        calls: dict[str, list[Call]] = defaultdict(list)
        for call in self.wrapper.calls:
            calls[call.event or call.name].append(call)
        return {
            call: place
            for name, own in calls.items()
            if len(own) == len(places[name])
            for call, place in zip(own, places[name], strict=True)
        }

    def unreported(self, matched: dict[Call, int], count: int) -> Iterator[tuple[list[Call], int]]:
        """Kernels that have no event, and the place of the event that follows them.

        They are given only where they are all that can have run between two of the `count` events.
        """
        runs = [list(run) for _, run in groupby(self.wrapper.calls, matched.__contains__)]
        for at, run in enumerate(runs):
            if run[0] not in matched and not any(call.event for call in run):
                previous = matched[runs[at - 1][-1]] if at else -1
                following = matched[runs[at + 1][0]] if runs[at + 1 :] else count
                if following == previous + 1:
                    yield run, following
