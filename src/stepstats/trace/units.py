"""Figures as a person reads them."""


def size(size_bytes: float) -> str:
    for unit, power, decimals in (("TiB", 40, 2), ("GiB", 30, 2), ("MiB", 20, 1), ("KiB", 10, 1)):
        if abs(size_bytes) >= 2**power:
            return f"{size_bytes / 2**power:.{decimals}f} {unit}"
    return f"{size_bytes:.0f} B"


def duration(duration_ns: float) -> str:
    for unit, unit_ns in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if abs(duration_ns) >= unit_ns * 0.9995:
            return f"{_three_digits(duration_ns / unit_ns)} {unit}"
    return f"{duration_ns:.0f} ns"


def share(part: float, whole: float) -> str:
    if not whole:
        return ""
    return "<1%" if 0 < part / whole < 0.005 else f"{part / whole:.0%}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _three_digits(value: float) -> str:
    return f"{value:.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f}"


def si(value: float) -> str:
    """'1.20 G' for 1.2e9, ready for its unit."""
    for prefix, factor in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= factor:
            return f"{_three_digits(value / factor)} {prefix}"
    return f"{value:.0f} "
