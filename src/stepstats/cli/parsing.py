"""Click commands from functions with annotated parameters.

Typer does the same, but with Pydantic it takes a quarter of a short command's time to import.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import click


class Option:
    """Its flag is by default the parameter's name, and for a bool also the same with `no-`."""

    def __init__(
        self, *flags: str, help: str, metavar: str | None = None, min: int | None = None
    ) -> None:
        self.flags, self.help, self.metavar, self.min = flags, help, metavar, min


class Argument:
    def __init__(self, *, help: str, metavar: str) -> None:
        self.help, self.metavar = help, metavar


class Command(click.Command):
    """Calls `function`, whose docstring is its help."""

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters
        self._declared = {name: get_args(one.annotation)[1] for name, one in parameters.items()}
        super().__init__(
            function.__name__,
            callback=function,
            params=list(map(_parameter, parameters.values())),
            help=function.__doc__,
        )

    def invoke(self, ctx: click.Context) -> None:
        for name, value in ctx.params.items():
            if isinstance(value, tuple):
                ctx.params[name] = list(value)
        try:
            super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        arguments = (one for one in self._declared.values() if isinstance(one, Argument))
        with formatter.section("Arguments"):
            formatter.write_dl([(one.metavar, one.help) for one in arguments])
        super().format_options(ctx, formatter)


def _parameter(parameter: inspect.Parameter) -> click.Parameter:
    kind, declared = get_args(parameter.annotation)
    if isinstance(kind, UnionType):
        kind = get_args(kind)[0]
    is_list = get_origin(kind) is list
    kind = get_args(kind)[0] if is_list else kind
    settings: dict[str, Any] = {
        # A reader has more to say than Click of a file that cannot be read.
        "type": click.Path(readable=False, path_type=Path) if kind is Path else kind,
        "metavar": declared.metavar,
        "required": parameter.default is parameter.empty,
    }
    if isinstance(declared, Argument):
        return click.Argument([parameter.name], nargs=-1 if is_list else 1, **settings)
    name = parameter.name.replace("_", "-")
    flags = declared.flags or [f"--{name}/--no-{name}" if kind is bool else f"--{name}"]
    if parameter.default not in (None, parameter.empty):
        settings |= {"default": parameter.default, "show_default": parameter.default is not False}
    if declared.min is not None:
        settings |= {"type": click.IntRange(declared.min), "metavar": declared.metavar or "N"}
    if kind is bool:
        # Click 8.2.0 never sets a flag that is given a type.
        settings |= {"is_flag": True, "type": None}
    return click.Option([*flags, parameter.name], help=declared.help, multiple=is_list, **settings)
