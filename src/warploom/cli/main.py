"""The `warploom` command. Each subcommand parses its arguments here, and does its work in a module of its own."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from typer.core import TyperGroup

from warploom.cli import bench, check, explain, export, gemm, generate, profile, results, selftest
from warploom.cli.scripts import UserScript
from warploom.cli.selftest.cases import PRODUCTS
from warploom.cli.shapes import SHAPES
from warploom.errors import ArgumentError, Error
from warploom.runtime import cache
from warploom.targets import MAIN_TARGETS


class _Commands(TyperGroup):
    """Shows a user's mistake as its message, without a traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # typer ends quietly
        except (Error, OSError, torch.OutOfMemoryError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from None


app = typer.Typer(
    cls=_Commands,
    help="A tile language, compiler, simulator and GEMM library for GPU tensor cores.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
cache_app = typer.Typer(help="List or clear the cache of compiled kernels. WARPLOOM_CACHE_DIR moves it.")
app.add_typer(cache_app, name="cache")


@app.command("gemm")
def gemm_command(
    sizes: Annotated[list[int] | None, typer.Argument(metavar="M N K", help="The shape of the product.")] = None,
    target: Annotated[str | None, typer.Option(help="Simulate this target, unless it is this machine's GPU.")] = None,
) -> None:
    """Compile, run and verify one product: beside cuBLAS on a GPU, or else on the simulator."""
    for line in gemm.run(sizes or (), target):
        typer.echo(line)


@app.command("bench")
def bench_command(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SUITE",
            help=f"Any of {', '.join(SHAPES)}; by default all of those. `draw` takes layers of published models at "
            "random, as draw-dense, draw-int4 and draw-fp8. `draw-moe` does so for experts, with skewed routing.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the draw.")] = 0,
    rows: Annotated[list[int] | None, typer.Option("-m", help="Only the shapes with this M. May be repeated.")] = None,
    peers: Annotated[bool, typer.Option(help="Time the installed peers, as well as cuBLAS.")] = True,
    json: Annotated[Path | None, typer.Option(help="Save the results here, not in warploom-bench-TIME.json.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the mean speed-ups in this PNG file.")] = None,
    load: Annotated[list[Path] | None, typer.Option(help="Show saved results instead. May be repeated.")] = None,
) -> None:
    """Time the library beside cuBLAS and the peers that are installed, verifying every product."""
    if plot:
        results.require_matplotlib()
        if plot.suffix != ".png" or not plot.parent.is_dir():
            raise ArgumentError(f"--plot takes a .png file in a folder that exists; got {plot}")
    if load:
        if suites or seed or rows or json or not peers:
            raise ArgumentError("--load measures nothing, so it goes only with --plot")
        report = results.Report.load(load)
    else:
        json = json or Path(time.strftime("warploom-bench-%Y%m%d-%H%M%S.json"))
        report = bench.run(suites or (), rows or (), peers, json, seed)

    console = Console(markup=False, highlight=False, emoji=False, width=200)  # wide enough never to cut a figure
    console.print(", ".join(f"{name}: {value}" for name, value in report.setting.items()))
    for table in report.tables():
        console.print(table)
    if json:
        typer.echo(f"\nSaved {json}")
    if plot:
        report.plot(plot)
        typer.echo(f"Saved {plot}")
    if failed := [
        result for result in report.results if any(name.startswith(results.OURS) for name in result.failures)
    ]:
        raise Error(f"warploom failed on {len(failed)} of {len(report.results)} shapes; the JSON has each message")


@app.command("generate")
def generate_command(
    model: Annotated[str, typer.Argument(help="A transformers model: its folder, or its name on the hub.")],
    prompt: Annotated[str, typer.Argument(help="It goes through the model's chat template, if there is one.")],
    kind: Annotated[str | None, typer.Option("--quantize", help="Quantise a 16-bit model to int4 or fp8.")] = None,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="Stop after so many.")] = 256,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    simulate: Annotated[bool, typer.Option("--simulate", help="Run on the simulator, which is very slow.")] = False,
) -> None:
    """Stream a model's answer to a prompt, and print its tokens a second."""
    generate.run(model, prompt, kind, max_new_tokens, raw, simulate)


@app.command("selftest")
def selftest_command(
    products: Annotated[
        list[str] | None, typer.Argument(metavar="PRODUCT", help=f"Any of {', '.join(PRODUCTS)}; by default all.")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Save the report here, not in warploom-selftest-TIME.json.")] = None,
) -> None:
    """Check every product and format against torch on this GPU, time them, and write one report."""
    selftest.run(products or (), json or Path(time.strftime("warploom-selftest-%Y%m%d-%H%M%S.json")), typer.echo)


File = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A script that calls kernels when it is run.")]
Rest = Annotated[list[str] | None, typer.Argument(help="The script's own arguments. Put `--` before them.")]
Sms = Annotated[int | None, typer.Option(min=1, help="The chip's multiprocessors. Two make persistent kernels loop.")]
OneTarget = Annotated[str, typer.Option("--target", "-t", help="The GPU to compile for.")]
Only = Annotated[str | None, typer.Option("--kernel", help="Only the kernels of this class.")]
Dry = Annotated[bool, typer.Option("--dry-run", help="Compile without simulating, as large tensors need.")]
Calls = Annotated[
    list[str] | None,
    typer.Option("--call", help="Import the script and make this call, as in 'Add()(float16\\[8, 64], None)'."),
]
Folder = Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="The folder to write in.")]


@app.command("check")
def check_command(
    file: File,
    arguments: Rest = None,
    targets: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", help=f"By default sm_90a. May be repeated; `all` is {', '.join(MAIN_TARGETS)}."),
    ] = None,
    all_candidates: Annotated[
        bool, typer.Option("--all-candidates", help="Check every tuning candidate, and that their results agree.")
    ] = False,
    sms: Sms = None,
    calls: Calls = None,
) -> None:
    """Run a script with its kernels on the simulator, which finds races, deadlocks and bad accesses."""
    names = [name for target in targets or ["sm_90a"] for name in (MAIN_TARGETS if target == "all" else [target])]
    if not check.Check(all_candidates, typer.echo).run(UserScript(file, arguments or (), sms, calls or ()), names):
        raise typer.Exit(1)


@app.command("explain")
def explain_command(
    file: File,
    arguments: Rest = None,
    target: OneTarget = "sm_90a",
    folder: Folder = Path(),
    only: Only = None,
    dry: Dry = False,
    sms: Sms = None,
    calls: Calls = None,
) -> None:
    """Write an HTML page for each kernel that a script calls: its C++, layouts, resources and timeline."""
    explain.run(UserScript(file, arguments or (), sms, calls or ()), target, only, dry, folder, typer.echo)


@app.command("export")
def export_command(
    file: File,
    arguments: Rest = None,
    target: OneTarget = "sm_90a",
    folder: Folder = Path(),
    only: Only = None,
    prefix: Annotated[str, typer.Option(help="How the names of the functions and files start.")] = "warploom",
    dry: Dry = False,
    sms: Sms = None,
    calls: Calls = None,
) -> None:
    """Write each kernel that a script calls as C++ source, with a C header and a launcher."""
    export.run(UserScript(file, arguments or (), sms, calls or ()), target, only, dry, prefix, folder, typer.echo)


@app.command("profile")
def profile_command(
    subject: Annotated[
        str,
        typer.Argument(metavar="FILE|SUITE", help=f"A script that calls kernels, or one of {', '.join(SHAPES)}."),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's own arguments, after `--`; or the product's M N K.")
    ] = None,
    folder: Folder = Path(),
    only: Only = None,
    blocks: Annotated[int, typer.Option(min=1, help="How many blocks to watch, spread over the grid.")] = 8,
    events: Annotated[int, typer.Option(min=1, help="How many regions and waits to keep for each warp.")] = 4096,
    calls: Calls = None,
) -> None:
    """Time each region and wait of a kernel on the GPU: a summary by warp role, and a trace for Perfetto."""
    profiler = profile.Profiler(only, blocks, events, folder, typer.echo)
    if subject in SHAPES and not calls:
        profiler.product(subject, arguments or ())
    else:
        profiler.script(UserScript(Path(subject), arguments or (), calls=calls or ()))


@cache_app.callback(invoke_without_command=True)
def cache_command(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        cache_list()


@cache_app.command("list")
def cache_list() -> None:
    """List the compiled kernels. Each folder holds the source and the binary."""
    for kernel in cache.kernels():
        typer.echo(f"{kernel.name:32} {kernel.target:8} {kernel.folder}")
    typer.echo(_cache_contents())


@cache_app.command("clear")
def cache_clear() -> None:
    """Delete the compiled kernels and tuning results. Other files in the folder are left alone."""
    contents = _cache_contents()
    cache.clear()
    typer.echo(f"Deleted {contents}")


def _cache_contents() -> str:
    return f"{len(cache.kernels())} kernels and {len(cache.winners())} tuning results in {cache.root()}"


if __name__ == "__main__":
    app()
