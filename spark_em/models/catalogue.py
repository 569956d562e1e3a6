"""The models that can be named on the command line and in saved files."""

from spark_em.core.model import ModelSettings
from spark_em.models.factor.model import FactorAnalysis
from spark_em.models.genetics.alleles import AlleleFrequencies
from spark_em.models.genetics.linkage import GeneticLinkage
from spark_em.models.grammar.model import Grammar
from spark_em.models.hmm.model import HiddenMarkov
from spark_em.models.irt.model import ItemResponse
from spark_em.models.mixed.model import MixedModel
from spark_em.models.mixture.bayesian import BayesianGaussianMixture
from spark_em.models.mixture.gaussian import GaussianMixture
from spark_em.models.mixture.model import Mixture
from spark_em.models.regression.censored import CensoredRegression
from spark_em.models.regression.truncated import TruncatedRegression
from spark_em.models.state_space.model import StateSpace
from spark_em.models.tomography.model import EmissionTomography

_SETTINGS_CLASSES: tuple[type[ModelSettings], ...] = (
    GaussianMixture,
    BayesianGaussianMixture,
    Mixture,
    GeneticLinkage,
    AlleleFrequencies,
    CensoredRegression,
    TruncatedRegression,
    FactorAnalysis,
    ItemResponse,
    HiddenMarkov,
    StateSpace,
    MixedModel,
    EmissionTomography,
    Grammar,
)
#: The settings class of each `kind`.
MODELS = {settings_class.kind: settings_class for settings_class in _SETTINGS_CLASSES}
