"""The command line. Bad input exits with 2, and any other failure with 1."""

import gc
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

import raypipe
from raypipe.errors import InputError, RaypipeError
from raypipe.execution import GARBAGE_THRESHOLD

if TYPE_CHECKING:
    from raypipe.pipeline.result import Result

app = typer.Typer(
    help="Find cancer subtypes in multi-omics cohorts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Study = Annotated[str, typer.Argument(help="A study.yaml, or a cBioPortal or GDC folder.")]
Run = Annotated[str, typer.Argument(help="The --out of an earlier run.")]
Out = Annotated[str, typer.Option(help="A folder or an s3:// URI.", metavar="URI")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", help="Override a setting, as in --set k=4.", metavar="KEY=VALUE"),
]


@app.command()
def demo(out: Out = "demo", settings: Set = None) -> None:
    """Simulate a cohort, write its files and study.yaml as a template, and run it."""
    _show(raypipe.demo(out, **_overrides(settings)), out)


@app.command()
def check(study: Study, settings: Set = None) -> None:
    """Read and audit the input, and estimate the cost. Nothing is fitted."""
    typer.echo(raypipe.check(study, **_overrides(settings)))


@app.command()
def fetch(
    study: Annotated[
        str | None, typer.Argument(help="Without one, every table is fetched.")
    ] = None,
    settings: Set = None,
) -> None:
    """Download and verify the reference data that a study needs, for working offline."""
    paths = raypipe.fetch(study, **_overrides(settings))
    typer.echo("\n".join(map(str, paths)) or "This study needs no download.")


@app.command()
def run(study: Study, out: Out, settings: Set = None) -> None:
    """Find the subtypes of a cohort. Run again, it resumes."""
    _show(raypipe.run(study, out, **_overrides(settings)), out)


@app.command()
def cluster(
    matrix: Annotated[str, typer.Argument(help="A table with samples in rows.")],
    out: Out,
    settings: Set = None,
) -> None:
    """Cluster any table by consensus sparse NMF."""
    _show(raypipe.cluster(matrix, out, **_overrides(settings)), out)


@app.command()
def match(run: Run, study: Study, out: Out, settings: Set = None) -> None:
    """Rate the cell lines of STUDY as models of a run's tumours."""
    _show(raypipe.match(run, study, out, **_overrides(settings)), out)


@app.command()
def predict(
    run: Annotated[str, typer.Argument(help="The --out of a run, or its exported classifier.")],
    study: Study,
    out: Out,
    settings: Set = None,
) -> None:
    """Classify the samples of STUDY with a finished run, and validate it if they have outcomes."""
    _show(raypipe.predict(run, study, out, **_overrides(settings)), out)


@app.command()
def export(run: Run, out: Annotated[str, typer.Option(help="The file to write.")]) -> None:
    """Save a run's classifier as one file, without any patient's name or measurements."""
    typer.echo(f"The classifier is in {raypipe.export(run, out)}")


@app.command()
def refresh(study: Study, out: Out, settings: Set = None) -> None:
    """Bring a finished run up to date with a changed cohort, keeping its subtypes' numbers."""
    _show(raypipe.refresh(study, out, **_overrides(settings)), out)


@app.command()
def prune(run: Run) -> None:
    """Remove every version of a run but the current one, and all that only they used."""
    typer.echo(raypipe.prune(run))


@app.command()
def report(
    run: Run,
    out: Annotated[str | None, typer.Option(help="The file to write.")] = None,
    anonymous: Annotated[
        bool, typer.Option("--anonymous", help="Omit identifiers and patients' clinical rows.")
    ] = False,
) -> None:
    """Draw a run's report again from what it stored."""
    typer.echo(f"The report is in {raypipe.report(run, out=out, anonymous=anonymous)}")


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(help="The --out of two or more runs.")],
    out: Annotated[str | None, typer.Option(help="A folder for a page and tables.")] = None,
) -> None:
    """Set runs side by side, with their clusters matched to the first's."""
    typer.echo(raypipe.compare(*runs, out=out))


@app.command()
def status(run: Run) -> None:
    """Show a run's progress, its timings and, if it failed, why."""
    from raypipe.pipeline.result import describe_status

    typer.echo(describe_status(raypipe.status(run)))


def _overrides(settings: list[str] | None) -> dict[str, Any]:
    from raypipe.config.study import parse_overrides

    overrides = parse_overrides(settings or [])
    for key in overrides.keys() & {"study", "matrix", "run", "out", "quiet"}:
        raise InputError(f"--set {key}: `{key}` is not a setting. See `raypipe --help`.")
    return overrides


def _show(result: "Result", out: str) -> None:
    from raypipe.pipeline.result import describe_result

    typer.echo(f"Results are in {out.rstrip('/')}/results\n")
    typer.echo(describe_result(result))


def main() -> None:
    """Run the command, and turn a failure into a message."""
    gc.set_threshold(GARBAGE_THRESHOLD)
    try:
        app(prog_name="raypipe")
    except Exception as error:
        if os.environ.get("RAYPIPE_TRACEBACK"):
            raise
        expected = isinstance(error, RaypipeError)
        hint = f"{type(error).__name__}: {error}\nSet RAYPIPE_TRACEBACK=1 to see where it happened."
        typer.echo(f"Error: {error if expected else hint}", err=True)
        sys.exit(error.exit_code if isinstance(error, RaypipeError) else 1)
