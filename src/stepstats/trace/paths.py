"""Source paths as a recording shows them."""


def shortened(file: str, working_folder: str) -> str:
    """A path from the job's working folder, or for an installed package from its top."""
    _, installed, inside = file.rpartition("-packages/")
    return inside if installed else file.removeprefix(f"{working_folder}/")
