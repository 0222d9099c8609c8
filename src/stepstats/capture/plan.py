"""Which steps to keep, and what to collect about them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    skip: int = 0
    # None keeps every step after the warm-up.
    steps: int | None = None
    # Watch every step, and keep only the one that fails, or else the last.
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
        return not self.until_oom and step >= self.skip

    def is_done_after(self, count: int) -> bool:
        return not self.until_oom and self.steps is not None and count >= self.skip + self.steps
