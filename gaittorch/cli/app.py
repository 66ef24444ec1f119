"""The Typer application and its list of commands."""

from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import gaittorch
from gaittorch.cli import evaluate, recognition, sweep, tools

app = typer.Typer(
    help="Recognize people by their gait, from video or silhouettes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reject a repeated single-valued option, of which Typer would keep the last value."""
        _, _, parsed_options = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(parsed_options).items():
            if count > 1 and not option.multiple:
                names = "/".join([*option.opts, *option.secondary_opts])
                ctx.fail(f"{names} was given {count} times, but it takes one value.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Group the options by `rich_help_panel`, which Typer's plain-text help ignores."""
        panels: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            default_title = f"{parameter.param_type_name.title()}s"
            title = getattr(parameter, "rich_help_panel", None) or default_title
            if record := parameter.get_help_record(ctx):
                panels.setdefault(title, []).append(record)
        for title, records in panels.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"gaittorch {gaittorch.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


for command in (
    tools.demo,
    evaluate.evaluate,
    evaluate.compare,
    recognition.enroll,
    recognition.identify,
    recognition.verify,
    recognition.info,
    sweep.sweep,
    sweep.scales,
    sweep.prepare,
    tools.train,
    tools.inspect,
    tools.benchmark,
):
    # By default, Typer truncates a command's summary to one line.
    summary = (command.__doc__ or "").partition(". ")[0].removesuffix(".")
    app.command(cls=_Command, short_help=f"{summary}.")(command)
