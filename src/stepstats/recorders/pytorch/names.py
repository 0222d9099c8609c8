"""Qualified names for modules and their parameters."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

import polars as pl
import torch

from stepstats.recorders.pytorch.census import own_tensors

_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_WRAPPED = re.compile(r"(^|\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\b")


def name_modules(
    existing: Iterable[torch.nn.Module], called: Collection[int]
) -> tuple[dict[int, str], pl.DataFrame]:
    """Each module's name by its id(), and each parameter's `module` and `name` by its `owner` id.

    The largest model that ran gets the names of `named_modules`. The names in any other begin
    with its class.
    """
    modules = {id(module): module for module in existing if "_modules" in vars(module)}
    children = {id(child) for module in modules.values() for child in module._modules.values()}
    roots = [module for key, module in modules.items() if key not in children]

    def importance(root: torch.nn.Module) -> tuple[bool, int, int]:
        parts = list(root.modules())
        sizes = (t.numel() for m in parts for t in own_tensors(m).values() if not _is_lazy(t))
        return any(id(part) in called for part in parts), sum(sizes), len(parts)

    names: dict[int, str] = {}
    parameters: dict[int, tuple[str, str]] = {}
    classes: Counter[str] = Counter()
    for place, root in enumerate(sorted(roots, key=importance, reverse=True)):
        model = _unwrapped(root)
        label = type(model).__name__
        classes[label] += 1
        if classes[label] > 1:
            label += f"#{classes[label]}"
        own_name = f"{label} (self)" if place == 0 and model._modules else label
        for path, module in model.named_modules():
            path = _WRAPPED.sub("", path)
            path = path if place == 0 else f"{label}.{path}".rstrip(".")
            name = names.setdefault(id(module), path or own_name)
            for attribute, tensor in own_tensors(module).items():
                parameters.setdefault(id(tensor), (name, f"{path}.{attribute}".lstrip(".")))
        for wrapper in root.modules():
            names.setdefault(id(wrapper), own_name)
    rows = [(owner, *named) for owner, named in parameters.items()]
    columns = {"owner": pl.Int64, "module": pl.String, "name": pl.String}
    return names, pl.DataFrame(rows, schema=columns, orient="row")


def _is_lazy(tensor: torch.Tensor) -> bool:
    return bool(torch.nn.parameter.is_lazy(tensor))


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    inner = module._modules.get("module" if isinstance(module, _WRAPPERS) else "_orig_mod")
    return module if inner is None else _unwrapped(inner)
