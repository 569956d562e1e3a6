"""The estimator and fitted model of each spark-em model."""

import pickle

import pytest

from spark_em import ml
from spark_em.core.settings import list_settings
from spark_em.ml.params import to_camel_case
from spark_em.models.catalogue import MODELS

pytestmark = pytest.mark.parametrize("settings_class", MODELS.values(), ids=MODELS)


def test_every_model_has_an_exported_estimator_with_its_settings(settings_class):
    name = settings_class.__name__
    assert {name, f"{name}Model"} <= set(ml.__all__)
    estimator = getattr(ml, name)()
    assert estimator.settings_class is settings_class
    assert estimator.model_class is getattr(ml, f"{name}Model")
    for setting in list_settings(settings_class):
        assert estimator.hasParam(to_camel_case(setting.name))


def test_estimator_is_picklable(settings_class):
    estimator = getattr(ml, settings_class.__name__)(maxIter=7)
    restored = pickle.loads(pickle.dumps(estimator))
    assert type(restored) is type(estimator)
    assert restored.getMaxIter() == 7
