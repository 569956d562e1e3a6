"""The base classes of every estimator and fitted model. `stages.py` pairs them for each model."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

from numpy.typing import ArrayLike
from pyspark import ml
from pyspark.ml.linalg import DenseVector, Vector, VectorUDT
from pyspark.ml.param import Param, TypeConverters
from pyspark.sql import DataFrame

from spark_em.api.fitting import warn_if_unconverged
from spark_em.api.planning import build_plan, choose_effort
from spark_em.api.result import Fit, fit_plans
from spark_em.core.capabilities import get_conditioning
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Numeric, Sparse
from spark_em.core.fit_record import FitRecord
from spark_em.core.layout import Layout
from spark_em.core.model import ModelSettings
from spark_em.core.settings import list_settings, validate_integer, validate_number
from spark_em.data.binding import list_input_columns
from spark_em.data.spark.source import SparkSource
from spark_em.fitting.plan import Plan
from spark_em.ml.params import (
    ParamDeclaration,
    declare_model_params,
    format_output_param,
    to_camel_case,
)
from spark_em.ml.persistence import PersistentStage
from spark_em.ml.summary import TrainingSummary
from spark_em.optimizers.catalogue import create_algorithm
from spark_em.persistence.checkpoints import release_checkpoint
from spark_em.persistence.stores import open_store

#: Keeps the outputs' default names from colliding with input columns before they are renamed.
_TEMPORARY_PREFIX = "<spark-em> "
#: MLlib's seeds are signed 64-bit integers, and NumPy's must not be negative.
_SEED_MODULUS = 2**64


class ModelStage(PersistentStage):
    """The Params that an estimator and its fitted model share. Defaults are MLlib's."""

    #: The spark-em model, whose settings and outputs are further Params.
    settings_class: ClassVar[type[ModelSettings]]
    param_declarations: ClassVar[Mapping[str, ParamDeclaration]] = {
        "featuresCol": ParamDeclaration(
            "vectors or arrays, if no columns are named", "features", TypeConverters.toString
        ),
        "weightCol": ParamDeclaration(
            "the frequency weight of each row", None, TypeConverters.toString
        ),
        "knownLabelCol": ParamDeclaration(
            "known components, null where unknown", None, TypeConverters.toString
        ),
        "tol": ParamDeclaration(
            "the estimated remaining gain at which to stop, in nats; if unset, em.fit's default",
            0.01,
            TypeConverters.toFloat,
        ),
        "maxIter": ParamDeclaration(
            "the maximum number of passes over the data", 100, TypeConverters.toInt
        ),
        "seed": ParamDeclaration("the random seed of the starts", 0, TypeConverters.toInt),
        "startCount": ParamDeclaration(
            "the number of starts; if unset, by the size of the problem", None, TypeConverters.toInt
        ),
        "aggregationDepth": ParamDeclaration(
            "ignored: the depth follows from the size of the statistics", 2, TypeConverters.toInt
        ),
        "algorithm": ParamDeclaration(
            "a name that the command's --algorithm accepts", None, TypeConverters.toString
        ),
        "checkpoint": ParamDeclaration(
            "a directory from which a rerun resumes", None, TypeConverters.toString
        ),
        "distributed": ParamDeclaration(
            "keep even small data on the executors", False, TypeConverters.toBoolean
        ),
    }

    def _build_settings(self) -> ModelSettings:
        """Return the spark-em model that the Params describe."""
        arguments = {}
        for setting in list_settings(self.settings_class):
            param_name = to_camel_case(setting.name)
            value = self._get_value(param_name)
            if value is not None:
                arguments[setting.name] = value
            elif setting.default is dataclasses.MISSING:
                raise SettingError(f"{type(self).__name__} needs the Param {param_name}")
        return self.settings_class(**arguments)


class FittedModel(ModelStage, ml.Model):
    """A fitted model. A subclass sets `settings_class`.

    Attributes:
        emFit: The `em.Fit`, with its summary, standard errors, plots and samples.
    """

    #: Defaults of Params that differ from those of the settings' fields.
    setting_defaults: ClassVar[Mapping[str, object]] = {}

    def __init_subclass__(cls) -> None:
        if "settings_class" in vars(cls):
            cls.param_declarations = declare_model_params(cls.settings_class, cls.setting_defaults)
            cls.__doc__ = cls.__doc__ or cls.settings_class.__doc__
        super().__init_subclass__()

    def __init__(self, emFit: Fit, summary: TrainingSummary | None = None) -> None:
        super().__init__()
        self.emFit = emFit
        self._summary = summary

    def __repr__(self) -> str:
        return f"{type(self).__name__}: uid={self.uid}, {self.emFit!r}"

    @property
    def numFeatures(self) -> int:
        return sum(
            (field.length or 1) if isinstance(field, Numeric | Sparse) else 1
            for field in self.emFit.record.layout.fields
        )

    @property
    def hasSummary(self) -> bool:
        return self._summary is not None

    @property
    def summary(self) -> TrainingSummary:
        if self._summary is None:
            raise RuntimeError(f"No training summary available for this {type(self).__name__}")
        return self._summary

    def predict(self, value: Vector | ArrayLike) -> DenseVector | int | float | str:
        """Return the model's first output for one row."""
        prediction = self.emFit.predict(_to_single_row(value))[0]
        return DenseVector(prediction) if prediction.ndim else prediction.item()

    def predictProbability(self, value: Vector | ArrayLike) -> DenseVector:
        """Return the posterior probability of each component for one row."""
        return DenseVector(self.emFit.predict_proba(_to_single_row(value))[0])

    def _transform(self, dataset: DataFrame) -> DataFrame:
        output_columns = self._get_output_columns()
        if not output_columns:
            return dataset
        _reject_duplicate_columns(dataset.columns, list(output_columns.values()))
        reads_named_columns = (
            self._build_settings().describe_columns().exact_names is not None
            or len(self.emFit.record.layout.fields) > 1
        )
        if reads_named_columns:
            output_columns = self._select_computable_outputs(output_columns, dataset)
        scored = self.emFit.transform(
            SparkSource(dataset, VectorUDT()),
            columns=None if reads_named_columns else self._get_value("featuresCol"),
            outputs=list(output_columns),
            prefix=_TEMPORARY_PREFIX,
        )
        assert isinstance(scored, DataFrame)
        return scored.withColumnsRenamed(
            {_TEMPORARY_PREFIX + output: column for output, column in output_columns.items()}
        )

    def _get_output_columns(self) -> dict[str, str]:
        """Return the column of each enabled output. As in MLlib, the probability comes first."""
        outputs = sorted(self.settings_class.outputs, key=lambda output: output != "probability")
        columns = {output: self._get_value(format_output_param(output)) for output in outputs}
        return {output: column for output, column in columns.items() if column}

    def _select_computable_outputs(
        self, output_columns: dict[str, str], dataset: DataFrame
    ) -> dict[str, str]:
        """Keep only the outputs that need no response, if `dataset` lacks an input column."""
        if set(self.emFit.input_columns or ()) <= set(dataset.columns):
            return output_columns
        computable = get_conditioning(self.emFit.record.model).predictor_outputs
        selected = {
            output: column for output, column in output_columns.items() if output in computable
        }
        return selected or output_columns  # If there is none, scoring reports the missing column.

    def _get_record(self) -> FitRecord:
        return self.emFit.record

    @classmethod
    def _create_from_record(cls, record: FitRecord | None) -> Self:
        if record is None:
            raise ValueError('it has no key "model"')
        if record.settings.kind != cls.settings_class.kind:
            raise ValueError(f'key "model.model" must be "{cls.settings_class.kind}"')
        return cls(Fit(record))


class _LoadKey(NamedTuple):
    """Plans with equal keys share one load of the data, and each pass over it."""

    layout: Layout
    checkpoint: str | None
    distributed: bool


class Estimator[Model: FittedModel](ModelStage, ml.Estimator[Model]):
    """An estimator. A subclass sets `model_class`, the type that `fit` returns."""

    model_class: type[Model]

    def __init_subclass__(cls) -> None:
        if model_class := vars(cls).get("model_class"):
            cls.settings_class = model_class.settings_class
            cls.param_declarations = model_class.param_declarations
            cls.__doc__ = cls.__doc__ or cls.settings_class.__doc__
        super().__init_subclass__()

    def fitMultiple(
        self, dataset: DataFrame, paramMaps: Sequence[dict[Param, object]]
    ) -> Iterator[tuple[int, Model]]:
        """Fit each map of Params. Maps that read the same columns share one load and each pass."""
        source = SparkSource(dataset)
        estimators = [self.copy(param_map) for param_map in paramMaps]
        names = [name for estimator in estimators for name in estimator._list_columns(source)]
        keep_partitions = any(estimator._get_value("distributed") for estimator in estimators)
        with source.pin_rows(list(dict.fromkeys(names)), keep_partitions):
            return iter(self._fit_estimators(estimators, source))

    def _fit_estimators(
        self, estimators: Sequence[Self], source: SparkSource
    ) -> list[tuple[int, Model]]:
        dataset = source.frame
        groups: dict[_LoadKey, dict[int, Plan]] = defaultdict(dict)
        for index, estimator in enumerate(estimators):
            plan, layout = estimator._build_plan(source)
            checkpoint = estimator._get_value("checkpoint") or None
            groups[_LoadKey(layout, checkpoint, estimator._get_value("distributed"))][index] = plan

        models = []
        for key, plans in groups.items():
            store = open_store(key.checkpoint, dataset.sparkSession) if key.checkpoint else None
            fits = fit_plans(list(plans.values()), source, key.layout, store, key.distributed)
            if store is not None:
                release_checkpoint(store)
            for index, fit in zip(plans, fits, strict=True):
                models.append((index, estimators[index]._create_model(fit, dataset)))
        return models

    def _fit(self, dataset: DataFrame) -> Model:
        [(_, model)] = self.fitMultiple(dataset, [{}])
        return model

    def _list_columns(self, source: SparkSource) -> list[str]:
        """Return the columns of `source` that a fit may read."""
        options = [self._get_value("weightCol"), self._get_value("knownLabelCol")]
        excluded_columns = self._list_excluded_columns(source)
        return list_input_columns([self._build_settings()], source, options, excluded_columns)

    def _list_excluded_columns(self, source: SparkSource) -> list[str]:
        features_column = self._get_value("featuresCol")
        return [name for name in source.names if name != features_column]

    def _build_plan(self, source: SparkSource) -> tuple[Plan, Layout]:
        settings = self._build_settings()
        algorithm = create_algorithm(self._get_value("algorithm"))
        max_passes = validate_integer("maxIter", self._get_value("maxIter"), minimum=0)
        tol = self._get_value("tol") if self.isSet("tol") else None
        if tol:
            validate_number("tol", tol, 0)
        # A model that names no columns reads only the features column.
        features_column = self._get_value("featuresCol")
        if settings.describe_columns().exact_names is None:
            source.require_column(features_column)
        return build_plan(
            settings,
            source,
            weights=self._get_value("weightCol") or None,
            labels=self._get_value("knownLabelCol") or None,
            excluded_columns=self._list_excluded_columns(source),
            algorithm=algorithm,
            tol=tol,
            tol_is_total=tol is not None,
            seed=self._get_value("seed") % _SEED_MODULUS,
            max_passes=max_passes,
            effort=choose_effort(self._get_value("startCount")),
        )

    def _create_model(self, fit: Fit, dataset: DataFrame) -> Model:
        model = self._copyValues(self.model_class(warn_if_unconverged(fit)))
        model._resetUid(self.uid)  # As in MLlib, so that the estimator's Params apply to it too.
        model._summary = TrainingSummary(model.copy(), dataset)
        return model


def _to_single_row(value: Vector | ArrayLike) -> list[ArrayLike]:
    return [value.toArray() if isinstance(value, Vector) else value]


def _reject_duplicate_columns(input_columns: Sequence[str], output_columns: Sequence[str]) -> None:
    """Raise a DataError if an output's name is not unique. Spark ignores case by default."""
    lowercase_names = [name.lower() for name in (*input_columns, *output_columns)]
    for name in output_columns:
        if lowercase_names.count(name.lower()) > 1:
            raise DataError(f'the output column "{name}" already exists')
