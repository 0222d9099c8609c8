"""The finding about collectives that no compute hides, on traces whose answers are known."""

import pytest
from made_exports import US, Job

import stepstats


def findings(folder, seed, collective_us, *, beside):
    """Each step has a kernel of 3 ms, and an all-reduce beside it or after it."""
    job = Job(seed)
    for step in range(3):
        began_us = job.host_us
        job.op("aten::mm", 3000)
        job.call("cudaLaunchKernel")
        not_before_us = 0 if beside else job.free_us[job.stream]
        job.kernel("ncclDevKernel_AllReduce_Sum_f32", collective_us, job.stream + 1, not_before_us)
        job.host_us = max(job.free_us.values())
        job.annotate(f"ProfilerStep#{step}", began_us)
    return stepstats.summary(job.load(folder))["findings"]


@pytest.mark.parametrize("seed", range(2))
def test_the_saving_is_the_exposed_time(tmp_path, seed):
    collective_us = Job(seed).draw(1500, 2900)
    (finding,) = findings(tmp_path, seed, collective_us, beside=False)
    assert (finding["kind"], finding["saving_ns"]) == ("collectives", collective_us * US)
    assert findings(tmp_path, seed, collective_us, beside=True) == []
