"""One logical table for every model, and the physical types that can hold its ids and times.

Each table has a column `id` and, for sequences, `time`. Both are either integers or dates.
"""

import functools
import shlex
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import spark_em as em
from spark_em.cli.arguments import build_parser
from spark_em.core.settings import list_settings
from spark_em.models.catalogue import MODELS
from tests.models import cases

#: Arrow types by name, for each logical type. The first is the reference.
PHYSICAL_TYPES = {
    "integer": {
        "int64": pa.int64(),
        "int16": pa.int16(),
        "float32": pa.float32(),
        "float64": pa.float64(),
        "decimal": pa.decimal128(38, 10),
        "text": pa.string(),
    },
    "date": {
        "date32": pa.date32(),
        "seconds": pa.timestamp("s"),
        "nanoseconds": pa.timestamp("ns"),
        "utc": pa.timestamp("us", "UTC"),
        "text": pa.string(),
    },
}
#: 2024-10-04. The dates then span the change of the clocks in Europe and in America.
FIRST_DAY = 20_000


class LogicalTable(NamedTuple):
    """`options` are the model's command-line options, from which its settings are built."""

    options: str
    columns: dict
    logical_types: tuple = ("integer", "date")


@functools.cache
def build_logical_tables():
    rng = np.random.default_rng(0)
    row_count = 240
    ids = rng.permutation(np.arange(row_count) % 4)
    x = rng.normal(size=row_count)
    y = 5.0 * (ids % 2) + x + rng.normal(size=row_count)
    grouped = {"id": ids, "x": x, "y": y}
    sequences = {"id": np.arange(row_count) // 60, "time": np.arange(row_count) % 60, "y": y}
    shuffled = rng.permutation(row_count)
    sequences = {name: values[shuffled] for name, values in sequences.items()}
    factors = dict(zip("abcd", cases.draw_factor_rows(row_count, 4, 1).T, strict=True))
    grades = cases.draw_item_responses(row_count, items=4, grades=3)[0].astype(int)
    system = em.parallel_beam(3, 8, 5).toarray()
    bins = {"system": list(system), "counts": rng.poisson(system @ np.arange(20.0, 29.0))}
    ordering = "--sequence id --order time"
    integer = ("integer",)
    return {
        "gaussian-mixture": LogicalTable("--k 2 --columns y x", grouped),
        "bayesian-gaussian-mixture": LogicalTable("--k 2 --columns y x", grouped),
        "mixture": LogicalTable("--k 2 --family gaussian:y categorical:id", grouped),
        "genetic-linkage": LogicalTable("--column id --classes 0 1 2 3", grouped, integer),
        "allele-frequencies": LogicalTable(
            "--column id --phenotypes 0=A/A,A/O 1=B/B,B/O 2=A/B 3=O/O", grouped, integer
        ),
        "censored-regression": LogicalTable("--formula 'y ~ x + C(id)' --lower 0", grouped),
        "truncated-regression": LogicalTable("--formula 'y ~ x + C(id)' --lower -9", grouped),
        "factor-analysis": LogicalTable("--factors 1 --columns a b c d", factors | {"id": ids}),
        "item-response": LogicalTable(
            "--form graded --columns id a b c",
            dict(zip(["id", "a", "b", "c"], grades.T, strict=True)),
            integer,
        ),
        "hidden-markov": LogicalTable(f"--states 2 --family gaussian:y {ordering}", sequences),
        "state-space": LogicalTable(
            f"--states 1 --columns y --observation 1 --offset free {ordering}", sequences
        ),
        "mixed-model": LogicalTable("--formula 'y ~ x + (1 | id)'", grouped),
        "emission-tomography": LogicalTable("--shape 3 3", bins),
        "grammar": LogicalTable(
            "--nonterminals 1", {"sentence": cases.draw_sentences(40), "id": ids[:40]}
        ),
    }


def list_options(kind):
    return shlex.split(build_logical_tables()[kind].options)


def build_model(kind):
    options = vars(build_parser().parse_args(["fit", kind, "data", *list_options(kind)]))
    names = [field.name for field in list_settings(MODELS[kind])]
    return MODELS[kind](**{name: options[name] for name in names if options.get(name) is not None})


def list_physical_types(logical_type):
    """Return the pairs of an id type and a time type. Text is a time only if it spells a date."""
    names = list(PHYSICAL_TYPES[logical_type])
    time_names = [name for name in names if (logical_type, name) != ("integer", "text")]
    return [(id_type, time_type) for id_type in names for time_type in time_names]


def build_table(kind, logical_type, physical_types=None):
    """Return an Arrow table, with a column `row` by which scored rows can be put back in order."""
    id_type, time_type = physical_types or list_physical_types(logical_type)[0]
    columns = dict(build_logical_tables()[kind].columns)
    for name, type_name in {"id": id_type, "time": time_type}.items():
        if name in columns:
            columns[name] = convert_integers(columns[name], logical_type, type_name)
    table = pa.table(columns)
    return table.append_column("row", pa.array(range(len(table))))


def convert_integers(values, logical_type, type_name):
    data_type = PHYSICAL_TYPES[logical_type][type_name]
    if logical_type == "date":
        return pa.array(FIRST_DAY + values, pa.int32()).cast(pa.date32()).cast(data_type)
    if pa.types.is_decimal(data_type):
        return pa.array(map(Decimal, values.tolist()), data_type)
    return pa.array(values).cast(data_type)


@functools.cache
def fit_reference(kind, logical_type):
    """Return the fit to the reference types in Arrow, and the log density of each row."""
    table = build_table(kind, logical_type)
    fit = em.fit(build_model(kind), table)
    return fit, fit.log_density(table)


def draw_variants(kind, count, seed):
    """Yield a logical type, with the physical types of a table to fit and of one to score."""
    rng = np.random.default_rng([seed, list(MODELS).index(kind)])
    logical_types = build_logical_tables()[kind].logical_types
    for index in range(count):
        logical_type = logical_types[index % len(logical_types)]
        choices = list_physical_types(logical_type)
        fit_index, score_index = rng.choice(len(choices), 2)
        yield logical_type, choices[fit_index], choices[score_index]


def assert_matches_reference(kind, logical_type, fit, scored):
    """`scored` is a pandas DataFrame with the columns `row` and `log_density`."""
    expected_fit, expected_densities = fit_reference(kind, logical_type)
    assert fit.n_params == expected_fit.n_params
    assert fit.n_observations == expected_fit.n_observations
    np.testing.assert_allclose(fit.log_likelihood, expected_fit.log_likelihood, rtol=1e-9)
    densities = scored.sort_values("row").log_density
    np.testing.assert_allclose(densities, expected_densities, rtol=1e-6, atol=1e-6)
