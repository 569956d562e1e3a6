"""The command line."""

import argparse
import codecs
from argparse import ArgumentParser
from collections.abc import Callable

import spark_em
from spark_em.cli.model_options import add_setting_options, format_usage
from spark_em.fitting.plan import MAX_PASSES
from spark_em.inference.selection import CRITERIA
from spark_em.models.catalogue import MODELS
from spark_em.optimizers.catalogue import ALGORITHMS

_DATA_HELP = "a CSV, Parquet or JSON lines file, a directory of them, a pattern, or table:NAME"
_SAVED_MODEL_HELP = "the directory that fit saved"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="spark-em",
        description="Fit latent-variable models by EM on Apache Spark.",
        epilog="Exit codes: 0 success, 1 Spark or Java failed, 2 invalid input, 3 not converged.",
    )
    parser.add_argument("--version", action="version", version=spark_em.__version__)
    parser.set_defaults(job=None)
    add_command = parser.add_subparsers(dest="command", required=True).add_parser

    fit = add_command("fit", help="fit a model")
    _add_model_parsers(fit, _add_fit_options, accepts_several=False)
    select = add_command("select", help="select the best model; a setting may have several values")
    _add_model_parsers(select, _add_select_options, accepts_several=True)
    _add_score_options(add_command("score", help="add a saved model's predictions to a table"))
    _add_sample_options(add_command("sample", help="draw random rows from a saved model"))
    _add_forecast_options(add_command("forecast", help="forecast each sequence by a saved model"))

    run = add_command("run", help="run a TOML job file")
    run.add_argument("job", help="the file, whose keys are the options of a command")
    run.add_argument("overrides", nargs=argparse.REMAINDER, help="options that override the file")
    return parser


def _add_model_parsers(
    command: ArgumentParser,
    add_command_options: Callable[[ArgumentParser], None],
    accepts_several: bool,
) -> None:
    """Add a subcommand for each model to `fit` or `select`."""
    subparsers = command.add_subparsers(dest="model", required=True, metavar="MODEL")
    for name, settings_class in MODELS.items():
        summary = (settings_class.__doc__ or "").partition("\n")[0]
        usage = format_usage(settings_class)
        parser = subparsers.add_parser(name, help=summary, description=summary, usage=usage)
        _add_estimation_options(parser)
        add_setting_options(parser.add_argument_group("model"), settings_class, accepts_several)
        add_command_options(parser)
        _add_csv_options(parser)
        _add_execution_options(parser)


def _add_estimation_options(parser: ArgumentParser) -> None:
    parser.add_argument("data", help=_DATA_HELP)
    parser.add_argument("--output", metavar="DIRECTORY", help="where to save the model")
    parser.add_argument("--report", metavar="FILE", help="write an HTML page with the plots")
    parser.add_argument("--checkpoint", metavar="DIRECTORY", help="a rerun resumes from here")
    parser.add_argument("--weights", metavar="COLUMN", help="the frequency weight of each row")
    parser.add_argument("--max-passes", type=int, default=MAX_PASSES, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="for the starts (default: 0)")
    parser.add_argument("--start-count", type=int, help="default: by the size of the problem")
    parser.add_argument("--distributed", action="store_true", help="keep even small data on Spark")


def _add_fit_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("fitting")
    group.add_argument("--labels", metavar="COLUMN", help="known components, empty where unknown")
    start = group.add_mutually_exclusive_group()
    start.add_argument("--start", metavar="DIRECTORY", help="start from this saved model")
    start.add_argument("--start-labels", metavar="COLUMN", help="start from these components")
    start.add_argument("--start-moments", action="store_true", help="start by method of moments")
    start.add_argument("--warm-start", action="store_true", help="start from --output if it exists")
    group.add_argument("--fixed", metavar="NAME", nargs="+", help="parameters of --start to fix")
    group.add_argument("--algorithm", choices=ALGORITHMS, metavar="NAME", help="%(choices)s")
    group.add_argument(
        "--tol",
        type=float,
        help="stop at this estimated remaining gain, in nats per row (default: at most 1e-7)",
    )
    group.add_argument(
        "--by", metavar="COLUMN", nargs="+", help="fit a model for each key; --output is a table"
    )


def _add_select_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("selection")
    group.add_argument("--criterion", choices=CRITERIA, default="bic", help="default: bic")
    group.add_argument(
        "--holdout", type=float, default=0.2, help="the fraction of rows held out (default: 0.2)"
    )


def _add_score_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=_SAVED_MODEL_HELP)
    parser.add_argument("data", help=_DATA_HELP)
    parser.add_argument("--columns", nargs="+", help="the columns, if not named as in the fit")
    parser.add_argument("--prefix", default="", help="a prefix for the names of the new columns")
    parser.add_argument("--by", metavar="COLUMN", nargs="+", help="the keys given to fit --by")
    _add_row_options(parser)


def _add_sample_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=_SAVED_MODEL_HELP)
    parser.add_argument("--rows", type=int, required=True, help="the number of rows")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--like", dest="data", help="a table to draw predictors or totals from")
    parser.add_argument("--length", type=int, help="of each sequence (default: one sequence)")
    _add_row_options(parser)


def _add_forecast_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=_SAVED_MODEL_HELP)
    parser.add_argument("data", help=_DATA_HELP)
    parser.add_argument("--steps", type=int, default=1, help="the number of steps (default: 1)")
    _add_row_options(parser)


def _add_row_options(parser: ArgumentParser) -> None:
    """Add the options of every command that outputs rows."""
    parser.add_argument(
        "--output",
        metavar="LOCATION",
        help="a new directory: of CSV if it ends in .csv, JSON lines if in .jsonl, else Parquet; "
        "or table:NAME (default: show 20 rows)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run's output")
    _add_execution_options(parser)
    _add_csv_options(parser)


def _add_csv_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("CSV")
    group.add_argument("--delimiter", type=_parse_character, help="default: inferred")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="default: inferred")
    group.add_argument("--encoding", type=_parse_encoding, default="utf-8", help="default: utf-8")
    group.add_argument("--totals", choices=("skip", "keep"), help='rows that begin with "Total"')
    group.add_argument("--na", choices=("missing", "text"), help='what "NA" is in a column of text')


def _add_execution_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("execution")
    group.add_argument("--metrics", metavar="FILE", help="write the result, or the error, as JSON")
    group.add_argument("--master", help="default: spark-submit's, or else local[*]")
    group.add_argument(
        "--conf",
        metavar="KEY=VALUE",
        type=_parse_spark_property,
        action="append",
        default=[],
        help="a Spark property",
    )
    group.add_argument("--quiet", action="store_true", help="show no progress")


def _parse_spark_property(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not (key.startswith("spark.") and separator):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form spark.KEY=VALUE")
    return key, value


def _parse_character(text: str) -> str:
    if text in ("tab", r"\t"):
        return "\t"
    if len(text) != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not one character")
    return text


def _parse_encoding(name: str) -> str:
    try:
        codecs.lookup(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"there is no encoding {name!r}") from None
    return name
