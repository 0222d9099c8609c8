"""Labels for a list of kernels."""

from collections import Counter

from stepstats.dialects.gpu.short_names import short_kernel_name


def told_apart(names: list[str]) -> list[str]:
    """Short names, numbered where they would be the same."""
    shorts = [short_kernel_name(name) for name in names]
    totals, seen = Counter(shorts), Counter[str]()
    for index, short in enumerate(shorts):
        seen[short] += 1
        shorts[index] = f"{short} #{seen[short]}" if totals[short] > 1 else short
    return shorts
