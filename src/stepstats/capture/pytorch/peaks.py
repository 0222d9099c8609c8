"""The highest memory of the whole run, by counters that see what no window did."""

from .. import resident
from ..resident import Resident
from ..window import DEVICE_PEAK, RISE_AFTER, RISE_BEFORE, ReadPeaks
from .devices import Accelerator, device_name


def reader(accelerator: Accelerator | None, at_first: Resident | None) -> ReadPeaks:
    """Call this when the last window has been written. `at_first` is from before the first one."""
    so_far, at_last = _device_peaks(accelerator), resident.read()

    def read() -> list[tuple[str, str, int]]:
        # The job may have reset its device's counter since.
        peaks = [(DEVICE_PEAK, *peak) for peak in [*so_far, *_device_peaks(accelerator)]]
        if accelerator or not (at_first and at_last and (now := resident.read())):
            return peaks
        # Resident memory has much in it besides tensors, so only its rises can be compared.
        return [
            (RISE_BEFORE, "CPU:0", at_first.peak_bytes - at_first.now_bytes),
            (RISE_AFTER, "CPU:0", now.peak_bytes - at_last.peak_bytes),
        ]

    return read


def _device_peaks(accelerator: Accelerator | None) -> list[tuple[str, int]]:
    if accelerator is None:
        return []
    peaks = {index: accelerator.counters(index)[1] for index in accelerator.indices}
    return [(device_name(accelerator.name, i), peak) for i, peak in peaks.items() if peak]
