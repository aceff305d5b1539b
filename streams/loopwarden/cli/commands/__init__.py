"""The commands. Only the one asked for is loaded, so that each starts quickly."""

import pkgutil
from importlib import import_module
from typing import Annotated

import typer

from loopwarden.cli.options import with_shared_options

COMMANDS = {
    "archive": ("report", "sql"),
    "operators": ("approve", "forget", "kill", "lift", "shadow"),
    "files": ("convert", "scan", "send"),
    "runs": ("diff", "export", "timeline"),
}
"""Modules with a function for each command. Any other module is the command of its name, and has
`command`, a function, or `group`, a Typer app."""


def run(arguments: list[str]) -> None:
    modules = {
        name.replace("_", "-"): module.name
        for module in pkgutil.iter_modules(__path__)
        for name in COMMANDS.get(module.name, [module.name])
    }
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_top)
    for name in arguments[:1] if arguments and arguments[0] in modules else sorted(modules):
        module = import_module(f"{__name__}.{modules[name]}")
        if hasattr(module, "group"):
            app.add_typer(module.group, name=name)
        else:
            function = getattr(module, name if modules[name] in COMMANDS else "command")
            register = app.command(name, context_settings=getattr(module, "CONTEXT", None))
            register(with_shared_options(function))
    app(arguments, prog_name="loopwarden")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"loopwarden {version('loopwarden')}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Stops LLM agents that loop, deadlock or overspend."""
