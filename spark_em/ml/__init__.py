"""`pyspark.ml` estimators. `GaussianMixture` replaces MLlib's by a change of import.

Every other model `X` has an estimator `X`, whose `fit` returns an `XModel`.
"""

from spark_em.ml.evaluation import LogLikelihoodEvaluator as LogLikelihoodEvaluator
from spark_em.ml.gaussian_mixture import GaussianMixture as GaussianMixture
from spark_em.ml.gaussian_mixture import GaussianMixtureModel as GaussianMixtureModel
from spark_em.ml.stages import AlleleFrequencies as AlleleFrequencies
from spark_em.ml.stages import AlleleFrequenciesModel as AlleleFrequenciesModel
from spark_em.ml.stages import BayesianGaussianMixture as BayesianGaussianMixture
from spark_em.ml.stages import BayesianGaussianMixtureModel as BayesianGaussianMixtureModel
from spark_em.ml.stages import CensoredRegression as CensoredRegression
from spark_em.ml.stages import CensoredRegressionModel as CensoredRegressionModel
from spark_em.ml.stages import EmissionTomography as EmissionTomography
from spark_em.ml.stages import EmissionTomographyModel as EmissionTomographyModel
from spark_em.ml.stages import FactorAnalysis as FactorAnalysis
from spark_em.ml.stages import FactorAnalysisModel as FactorAnalysisModel
from spark_em.ml.stages import GeneticLinkage as GeneticLinkage
from spark_em.ml.stages import GeneticLinkageModel as GeneticLinkageModel
from spark_em.ml.stages import Grammar as Grammar
from spark_em.ml.stages import GrammarModel as GrammarModel
from spark_em.ml.stages import HiddenMarkov as HiddenMarkov
from spark_em.ml.stages import HiddenMarkovModel as HiddenMarkovModel
from spark_em.ml.stages import ItemResponse as ItemResponse
from spark_em.ml.stages import ItemResponseModel as ItemResponseModel
from spark_em.ml.stages import MixedModel as MixedModel
from spark_em.ml.stages import MixedModelModel as MixedModelModel
from spark_em.ml.stages import Mixture as Mixture
from spark_em.ml.stages import MixtureModel as MixtureModel
from spark_em.ml.stages import StateSpace as StateSpace
from spark_em.ml.stages import StateSpaceModel as StateSpaceModel
from spark_em.ml.stages import TruncatedRegression as TruncatedRegression
from spark_em.ml.stages import TruncatedRegressionModel as TruncatedRegressionModel
from spark_em.ml.summary import TrainingSummary as TrainingSummary

__all__ = sorted(name for name, value in globals().items() if isinstance(value, type))
