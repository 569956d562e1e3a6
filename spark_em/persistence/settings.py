"""The stored form of settings.

Each built-in class has an explicit list of keys, which are also its constructor's arguments, so
renaming anything in the code cannot change a format. A user's class is stored by its own fields.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spark_em.core.model import ModelSettings
from spark_em.core.settings import Json, list_settings
from spark_em.families.base import Family
from spark_em.families.conjugate_prior import ConjugatePrior
from spark_em.models.grammar.nltk_grammars import NltkGrammar, serialize_productions
from spark_em.models.mixed.kinship import Pedigree, Relationship


class ModelSchema(NamedTuple):
    """`class_name` is part of a checkpoint's identity."""

    class_name: str
    keys: tuple[str, ...]


_REGRESSION_KEYS = ("formula", "lower", "upper", "log")

MODEL_SCHEMAS = {
    "gaussian-mixture": ModelSchema(
        "GaussianMixture", ("k", "columns", "covariance", "prior", "min_variance", "rank")
    ),
    "bayesian-gaussian-mixture": ModelSchema(
        "BayesianGaussianMixture",
        ("k", "columns", "covariance", "prior", "min_variance", "weight_prior", "concentration"),
    ),
    "mixture": ModelSchema("Mixture", ("family", "k")),
    "genetic-linkage": ModelSchema("GeneticLinkage", ("column", "classes")),
    "allele-frequencies": ModelSchema("AlleleFrequencies", ("phenotypes", "column")),
    "censored-regression": ModelSchema("CensoredRegression", _REGRESSION_KEYS),
    "truncated-regression": ModelSchema("TruncatedRegression", _REGRESSION_KEYS),
    "factor-analysis": ModelSchema("FactorAnalysis", ("factors", "columns", "noise")),
    "item-response": ModelSchema(
        "ItemResponse",
        ("form", "columns", "nodes", "discrimination_prior", "intercept_prior", "guessing_prior"),
    ),
    "hidden-markov": ModelSchema(
        "HiddenMarkov",
        ("family", "states", "sequence", "order", "allowed", "initial_prior", "transition_prior"),
    ),
    "state-space": ModelSchema(
        "StateSpace",
        (
            "states",
            "columns",
            "sequence",
            "order",
            "step",
            "transition",
            "observation",
            "offset",
            "process_noise",
            "measurement_noise",
            "initial_mean",
            "initial_covariance",
        ),
    ),
    "mixed-model": ModelSchema(
        "MixedModel", ("formula", "reml", "pedigree", "relationship", "related")
    ),
    "emission-tomography": ModelSchema(
        "EmissionTomography",
        ("shape", "counts", "system", "background", "attenuation", "smoothing"),
    ),
    "grammar": ModelSchema("Grammar", ("rules", "nonterminals", "column")),
}

FAMILY_KEYS = {
    "gaussian": ("columns", "covariance", "min_variance", "rank"),
    "student-t": ("columns", "df", "covariance"),
    "laplace": ("columns",),
    "poisson": ("columns",),
    "bernoulli": ("columns",),
    "binomial": ("columns", "trials"),
    "categorical": ("columns", "levels"),
    "multinomial": ("columns", "total"),
    "exponential": ("columns",),
    "gamma": ("columns",),
    "log-normal": ("columns",),
    "linear-regression": ("formula",),
}

_NESTED_KEYS: dict[type, tuple[str, ...]] = {
    ConjugatePrior: ("mean", "shrinkage", "dof", "scale"),
    Pedigree: ("ids", "sires", "dams"),
    Relationship: ("ids", "matrix"),
}


def encode_settings(value: object) -> Json:
    """Return a model, a family or one of their settings as JSON's types."""
    if dataclasses.is_dataclass(value):
        encoded = {key: encode_settings(getattr(value, key)) for key in _list_keys(value)}
        return {"family": value.kind, **encoded} if isinstance(value, Family) else encoded
    if isinstance(value, list | tuple):
        items = map(encode_settings, value)
        # JSON has no infinity, which is the standard deviation of a flat prior.
        return [None if isinstance(item, float) and item == math.inf else item for item in items]
    if isinstance(value, NltkGrammar):
        return serialize_productions(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def get_stored_class_name(settings: ModelSettings) -> str:
    schema = MODEL_SCHEMAS.get(settings.kind)
    return type(settings).__name__ if schema is None else schema.class_name


def _list_keys(value: object) -> Sequence[str]:
    if isinstance(value, ModelSettings) and value.kind in MODEL_SCHEMAS:
        return MODEL_SCHEMAS[value.kind].keys
    if isinstance(value, Family) and value.kind in FAMILY_KEYS:
        return FAMILY_KEYS[value.kind]
    return _NESTED_KEYS.get(type(value)) or [field.name for field in list_settings(type(value))]
