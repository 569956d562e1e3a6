"""An estimator and a fitted model for each model but the Gaussian mixture.

Their Params and docstrings are generated from `settings_class`.
"""

import spark_em as em
from spark_em.ml.base import Estimator, FittedModel


class AlleleFrequenciesModel(FittedModel):
    settings_class = em.AlleleFrequencies


class AlleleFrequencies(Estimator[AlleleFrequenciesModel]):
    model_class = AlleleFrequenciesModel


class BayesianGaussianMixtureModel(FittedModel):
    settings_class = em.BayesianGaussianMixture


class BayesianGaussianMixture(Estimator[BayesianGaussianMixtureModel]):
    model_class = BayesianGaussianMixtureModel


class CensoredRegressionModel(FittedModel):
    settings_class = em.CensoredRegression


class CensoredRegression(Estimator[CensoredRegressionModel]):
    model_class = CensoredRegressionModel


class EmissionTomographyModel(FittedModel):
    settings_class = em.EmissionTomography


class EmissionTomography(Estimator[EmissionTomographyModel]):
    model_class = EmissionTomographyModel


class FactorAnalysisModel(FittedModel):
    settings_class = em.FactorAnalysis


class FactorAnalysis(Estimator[FactorAnalysisModel]):
    model_class = FactorAnalysisModel


class GeneticLinkageModel(FittedModel):
    settings_class = em.GeneticLinkage


class GeneticLinkage(Estimator[GeneticLinkageModel]):
    model_class = GeneticLinkageModel


class GrammarModel(FittedModel):
    settings_class = em.Grammar


class Grammar(Estimator[GrammarModel]):
    model_class = GrammarModel


class HiddenMarkovModel(FittedModel):
    settings_class = em.HiddenMarkov


class HiddenMarkov(Estimator[HiddenMarkovModel]):
    model_class = HiddenMarkovModel


class ItemResponseModel(FittedModel):
    settings_class = em.ItemResponse


class ItemResponse(Estimator[ItemResponseModel]):
    model_class = ItemResponseModel


class MixedModelModel(FittedModel):
    settings_class = em.MixedModel


class MixedModel(Estimator[MixedModelModel]):
    model_class = MixedModelModel


class MixtureModel(FittedModel):
    settings_class = em.Mixture


class Mixture(Estimator[MixtureModel]):
    model_class = MixtureModel


class StateSpaceModel(FittedModel):
    settings_class = em.StateSpace


class StateSpace(Estimator[StateSpaceModel]):
    model_class = StateSpaceModel


class TruncatedRegressionModel(FittedModel):
    settings_class = em.TruncatedRegression


class TruncatedRegression(Estimator[TruncatedRegressionModel]):
    model_class = TruncatedRegressionModel
