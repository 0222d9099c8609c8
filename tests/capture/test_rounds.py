"""Where iterations end in loops with several optimizers. The loops are real, and say themselves
where each iteration begins; an optimizer is any object, so no runtime is needed."""

import sys
import threading

import pytest

from stepstats.capture.pytorch.rounds import Rounds


class Optimizer:
    def __init__(self, name, log):
        self.name, self._log = name, log
        log.rounds.made(self)

    def step(self):
        self._log.updated(self, sys._getframe(1))


class Log:
    """`found` has the steps as capture would cut them, and `true` as the loop ran them."""

    def __init__(self):
        self.rounds, self.true, self.found = Rounds(), [], [""]

    def iterations(self, count=40):
        for number in range(count):
            self.true.append("")
            yield number

    def updated(self, optimizer, caller):
        verdict = self.rounds.updated([id(optimizer)], caller)
        self.true[-1] += optimizer.name
        if verdict.corrects:
            self.found = ["?"]
        elif self.found[-1] and not verdict.continues:
            self.found.append("")
        self.found[-1] += optimizer.name
        if verdict.ends:
            self.found.append("")


def one_after_the_other(log, a, b):
    for _ in log.iterations():
        a.step()
        b.step()


def inner_loop_first(log, a, b):
    for _ in log.iterations():
        for _ in range(5):
            a.step()
        b.step()


def inner_loop_last(log, a, b):
    for _ in log.iterations():
        b.step()
        left = 3
        while left:
            a.step()
            left -= 1


def second_now_and_then(log, a, b):
    for number in log.iterations():
        a.step()
        if number % 5 == 4:
            b.step()


def first_now_and_then(log, a, b):
    for number in log.iterations():
        if number % 3 == 0:
            b.step()
        a.step()


def second_twice(log, a, b):
    for _ in log.iterations():
        a.step()
        b.step()
        b.step()


def loop_over_optimizers(log, a, b):
    for _ in log.iterations():
        for optimizer in (a, b):
            optimizer.step()


def inside_functions(log, a, b):
    def update(optimizer):
        with memoryview(b""):
            optimizer.step()

    def training_step():
        update(a)
        update(b)

    for _ in log.iterations():
        training_step()


def second_never(log, a, b):
    for _ in log.iterations():
        a.step()


def one_training_after_another(log, a, b):
    with memoryview(b""):
        for _ in log.iterations(8):
            a.step()
    for _ in log.iterations(32):
        b.step()


@pytest.mark.parametrize(
    "loop",
    [
        *(one_after_the_other, inner_loop_first, inner_loop_last, second_now_and_then),
        *(first_now_and_then, second_twice, loop_over_optimizers, inside_functions),
        *(second_never, one_training_after_another),
    ],
)
def test_a_step_is_an_iteration(loop):
    log = Log()
    # On a thread of its own, it is inside none of pytest's loops.
    thread = threading.Thread(target=loop, args=(log, Optimizer("a", log), Optimizer("b", log)))
    thread.start()
    thread.join()
    assert len(log.true) == 40
    found = [step for step in log.found if step]
    # The first iteration may be spent on learning the loop.
    assert found[1:] == log.true[1:]


def test_many_optimizers_make_one_step():
    log = Log()
    optimizers = [Optimizer("a", log) for _ in range(50)]
    for _ in log.iterations(4):
        for optimizer in optimizers:
            optimizer.step()
    assert log.found == [*log.true, ""]
