"""Labels for a list of kernels."""

from collections import Counter

from stepstats.dialects.gpu.short_names import short_kernel_name


def told_apart(names: list[str]) -> list[str]:
    """Short names, numbered where those of different kernels would be the same."""
    labels = {name: short_kernel_name(name) for name in names}
    totals, seen = Counter(labels.values()), Counter[str]()
    for name, short in labels.items():
        seen[short] += 1
        labels[name] = f"{short} #{seen[short]}" if totals[short] > 1 else short
    return [labels[name] for name in names]
