"""The relationship matrix A of a mixed model's groups: from a pedigree, or given directly."""

import graphlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse
lazy import pandas as pd
lazy import pyarrow as pa

from spark_em.core.arrays import Array, Integers
from spark_em.core.errors import DataError, SettingError
from spark_em.core.messages import format_names
from spark_em.core.settings import to_float_array, validate_levels
from spark_em.core.values import format_level
from spark_em.kernels.inbreeding import compute_mendelian_variances

#: A relationship matrix is dense, so an E step takes cubic time. A pedigree may be far larger.
MAX_RELATIONSHIP_IDS = 5000
#: A matrix from markers is singular, so eigenvalues are floored at this fraction of their mean.
_MIN_EIGENVALUE_FRACTION = 1e-6
#: Rounded entries explain a negative eigenvalue down to this fraction of the mean eigenvalue.
_NEGATIVE_EIGENVALUE_TOLERANCE = 1e-3
#: Entries that were written with seven digits are symmetric to this fraction of the largest.
_SYMMETRY_TOLERANCE = 1e-6

_UNKNOWN_PARENT = re.compile(r"|0|[.?]|-\d*|na|n/a|nan|null|none|unknown", re.IGNORECASE)
#: The column names that identify the individual, the sire and the dam.
_ROLE_NAMES = ("id|animal|individual|offspring", "sire|father", "dam|mother")


@dataclass(frozen=True, eq=False)
class Precision:
    """The entries of A⁻¹ on and below its diagonal, in coordinate format, and log |A|."""

    rows: Integers
    columns: Integers
    values: Array
    log_determinant: float


def build_identity_precision(group_count: int) -> Precision:
    """Return the precision of unrelated groups."""
    indices = np.arange(group_count)
    return Precision(indices, indices, np.ones(group_count), 0.0)


def _build_precision(inverse: Array | sparse.sparray, log_determinant: float) -> Precision:
    lower = sparse.tril(sparse.coo_array(inverse), format="coo")
    return Precision(lower.row, lower.col, lower.data, log_determinant)


@dataclass(frozen=True)
class Pedigree:
    """Individuals with their parents. Parents precede their offspring; "" is an unknown parent."""

    description: ClassVar[str] = "pedigree"

    ids: tuple[str, ...]
    sires: tuple[str, ...]
    dams: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<{len(self.ids):,} individuals>"

    def compute_precision(self) -> Precision:
        """Apply Henderson's rules, with inbreeding.

        A⁻¹ = Tᵀ D⁻¹ T, where T subtracts half of each known parent from an individual, and D
        holds the Mendelian sampling variances.
        """
        count = len(self.ids)
        indices = {individual: index for index, individual in enumerate(self.ids)}
        sire_indices = [indices.get(sire, -1) for sire in self.sires]
        dam_indices = [indices.get(dam, -1) for dam in self.dams]
        parent_indices = np.array([sire_indices, dam_indices])
        variances = compute_mendelian_variances(np.ascontiguousarray(parent_indices.T))

        is_known = parent_indices >= 0
        offspring_indices = np.nonzero(is_known)[1]
        coordinates = (offspring_indices, parent_indices[is_known])
        halves = np.full(len(offspring_indices), 0.5)
        contrasts = sparse.identity(count) - sparse.csr_array((halves, coordinates), (count, count))
        inverse = contrasts.T @ sparse.diags(1 / variances) @ contrasts
        return _build_precision(inverse, float(np.log(variances).sum()))


@dataclass(frozen=True, eq=False)
class Relationship:
    """A relationship matrix whose rows and columns are in the order of `ids`."""

    description: ClassVar[str] = "relationship matrix"

    ids: tuple[str, ...]
    matrix: Array

    def __repr__(self) -> str:
        return f"<{len(self.ids):,} × {len(self.ids):,} matrix>"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Relationship)
            and self.ids == other.ids
            and np.array_equal(self.matrix, other.matrix)
        )

    def __hash__(self) -> int:
        return hash(self.ids)

    def compute_precision(self) -> Precision:
        """Invert the matrix, with its eigenvalues floored."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.matrix)
        if not eigenvalues[0] > -_NEGATIVE_EIGENVALUE_TOLERANCE * eigenvalues.mean():
            raise DataError(
                "the relationship matrix is not positive semi-definite: its smallest eigenvalue "
                f"is {eigenvalues[0]:.3g}"
            )
        eigenvalues = np.maximum(eigenvalues, _MIN_EIGENVALUE_FRACTION * eigenvalues.mean())
        inverse = (eigenvectors / eigenvalues) @ eigenvectors.T
        return _build_precision(inverse, float(np.log(eigenvalues).sum()))


type Kinship = Pedigree | Relationship


def read_pedigree(source: object) -> Pedigree:
    """Convert a table, a dict of columns or a list of rows: individual, sire and dam."""
    if isinstance(source, Pedigree):
        return source
    parents = _collect_parents(_read_pedigree_rows(source))
    # Sorting makes the result independent of the order of the rows.
    graph = {
        individual: [parent for parent in parents[individual] if parent]
        for individual in sorted(parents)
    }
    try:
        ids = tuple(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise DataError(f'in the pedigree "{cycle[0]}" is its own ancestor') from None
    sires, dams = zip(*(parents.get(individual, ("", "")) for individual in ids), strict=True)
    return Pedigree(ids, sires, dams)


def _read_pedigree_rows(source: object) -> list[list[str]]:
    """Return each row's individual, sire and dam as text, with "" for null."""
    table = _to_pandas([] if isinstance(source, str) else source)
    table = table.iloc[:, _find_pedigree_columns([str(name) for name in table.columns])]
    if table.empty:
        raise DataError("the pedigree has no rows")
    raw_rows = table.astype(object).where(table.notna(), "").to_numpy().tolist()
    rows = [[format_level(value).strip() for value in row] for row in raw_rows]
    if any(individual == "" for individual, _, _ in rows):
        raise DataError("the pedigree has a row without an individual")
    return rows


def _to_pandas(source: object) -> pd.DataFrame:
    """Return any table with its column names. Integers beside a null stay exact."""
    if isinstance(source, pd.DataFrame):
        return source
    if hasattr(source, "toArrow"):  # A Spark DataFrame is recognized without importing pyspark.
        source = source.toArrow()
    if hasattr(source, "__arrow_c_stream__"):
        return pa.table(source).to_pandas(integer_object_nulls=True)
    if isinstance(source, list):
        source = [row.asDict() if hasattr(row, "asDict") else row for row in source]
    return pd.DataFrame(source, dtype=None if isinstance(source, np.ndarray) else object)


def _find_pedigree_columns(names: Sequence[str]) -> list[int]:
    """Return the column indices of the individual, sire and dam: by name, or else by position."""
    individuals, sires, dams = (_match_columns(names, pattern) for pattern in _ROLE_NAMES)
    if len(names) == 3 and len(sires) == len(dams) == 1:
        individuals = [index for index in range(3) if index not in sires + dams]
    matches = (individuals, sires, dams)
    if all(len(indices) == 1 for indices in matches):
        return [indices[0] for indices in matches]
    if len(names) == 3 and all(indices in ([], [role]) for role, indices in enumerate(matches)):
        return [0, 1, 2]
    raise SettingError(
        "pedigree must be a table of three columns (individual, sire, dam), or have columns of "
        f"those names; it has {format_names(names) or 'none'}"
    )


def _match_columns(names: Sequence[str], pattern: str) -> list[int]:
    """Return the indices of the names that match `pattern`, also as a plural or followed by id."""
    expression = re.compile(f"({pattern})s?.?(id)?", re.IGNORECASE)
    return [index for index, name in enumerate(names) if expression.fullmatch(name)]


def _collect_parents(rows: Sequence[Sequence[str]]) -> dict[str, tuple[str, str]]:
    """Return the sire and dam of each individual that has a row."""
    individuals = {individual for individual, _, _ in rows}
    parents: dict[str, tuple[str, str]] = {}
    for individual, sire_text, dam_text in rows:
        sire = _normalize_parent(sire_text, individuals)
        dam = _normalize_parent(dam_text, individuals)
        if sire and sire == dam and sire not in individuals:
            raise DataError(
                f'in the pedigree "{sire}" is both parents of "{individual}"; leave unknown '
                "parents empty, or add a row for a parent that was self-fertilized"
            )
        if parents.setdefault(individual, (sire, dam)) != (sire, dam):
            raise DataError(f'the pedigree gives "{individual}" two different pairs of parents')
    return parents


def _normalize_parent(text: str, individuals: Collection[str]) -> str:
    """Return a parent's id, or "" if it is unknown.

    Nulls turn a column of integers into floats, so a file may hold the parent 10 as "10.0".
    """
    if text in individuals:
        return text
    text = re.sub(r"^(-?\d+)\.0$", r"\1", text)
    return "" if text not in individuals and _UNKNOWN_PARENT.fullmatch(text) else text


def read_relationship(source: object) -> Relationship:
    """Convert a square DataFrame whose columns are the ids, or a dict of `ids` and `matrix`."""
    if isinstance(source, Relationship):
        return source
    if isinstance(source, Mapping) and source.keys() == {"ids", "matrix"}:
        return _validate_relationship(source["ids"], source["matrix"])
    if hasattr(source, "__arrow_c_stream__"):
        table = _align_rows_with_columns(_to_pandas(source))
        return _validate_relationship(table.columns, table)
    raise SettingError(
        "relationship must be a square DataFrame with the ids as its columns; "
        f"got {type(source).__name__}"
    )


def _align_rows_with_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Order the rows by their ids, which are in an extra first column, in the index, or absent."""
    if table.shape[1] > len(table):
        table = table.set_index(table.columns[0])
    row_ids = validate_levels("relationship", table.index)
    column_ids = validate_levels("relationship", table.columns)
    if set(row_ids) == set(column_ids):
        return table.set_axis(row_ids).loc[list(column_ids)]
    default_row_ids = tuple(map(str, range(len(column_ids))))
    if row_ids != default_row_ids:
        unmatched = sorted(set(row_ids) ^ set(column_ids))
        raise DataError(f"only one side of the matrix has the id {format_names(unmatched)}")
    return table


def _validate_relationship(raw_ids: object, raw_matrix: object) -> Relationship:
    ids = validate_levels("relationship", raw_ids)
    count = len(ids)
    if count > MAX_RELATIONSHIP_IDS:
        raise DataError(
            f"a relationship matrix is limited to {MAX_RELATIONSHIP_IDS:,} ids; got {count:,}"
        )
    matrix = to_float_array("relationship", raw_matrix)
    is_valid = (
        matrix.shape == (count, count)
        and np.isfinite(matrix).all()
        and np.abs(matrix - matrix.T).max() <= _SYMMETRY_TOLERANCE * matrix.max()
    )
    if not is_valid:
        raise DataError(f"the relationship matrix must be symmetric, finite and {count} by {count}")
    return Relationship(ids, matrix)
