"""Source paths as a recording shows them."""

from pathlib import Path


def shortened(file: str) -> str:
    """A path from the working directory, or for an installed package from its top."""
    _, installed, inside = file.rpartition("-packages/")
    return inside if installed else file.removeprefix(f"{Path.cwd()}/")
