"""Which steps to keep, and what to collect about them."""

import math
from dataclasses import dataclass
from functools import cached_property

# Of one evaluation. From the second step on, the first one's results may still be held.
MAX_EVALUATION_STEPS = 3


@dataclass(frozen=True)
class Plan:
    skip: int = 0
    # None keeps every step after the warm-up.
    steps: int | None = None
    # Listen for a shortage of memory in every step, and keep a step even if it survives one.
    until_oom: bool = False
    # The fields of ExecutorOpts.
    record_timeline: bool = True
    record_costs: bool = True
    record_partition_graphs: bool = True
    report_tensor_allocations_upon_oom: bool = True

    def switches(self) -> dict[str, bool]:
        return {
            name: on for name, on in vars(self).items() if name.startswith(("record", "report"))
        }

    def keeps(self, step: int) -> bool:
        return step >= self.skip

    @cached_property
    def length(self) -> float:
        """After so many steps, it is done."""
        return math.inf if self.steps is None else self.skip + self.steps
