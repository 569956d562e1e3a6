"""The EM algorithm on Apache Spark.

import spark_em as em

fit = em.fit(em.GaussianMixture(k=3, columns=["spend", "visits"]), data)
scored = fit.transform(data)
"""

# The imports are lazy because every Spark worker imports this package and needs little of it.
lazy from spark_em.api.checks import check_model as check_model
lazy from spark_em.api.detectors import detector_bins as detector_bins
lazy from spark_em.api.fitting import fit as fit
lazy from spark_em.api.keyed import transform_by as transform_by
lazy from spark_em.api.modes import Modes as Modes
lazy from spark_em.api.result import Fit as Fit
lazy from spark_em.api.result import load as load
lazy from spark_em.api.selection import Selection as Selection
lazy from spark_em.api.selection import select as select
lazy from spark_em.api.simulation import inverse_transform as inverse_transform
lazy from spark_em.api.streaming import Updater as Updater
lazy from spark_em.core.blocks import Block as Block
lazy from spark_em.core.constraints import NonNegative as NonNegative
lazy from spark_em.core.constraints import Positive as Positive
lazy from spark_em.core.constraints import PositiveDefinite as PositiveDefinite
lazy from spark_em.core.constraints import Probability as Probability
lazy from spark_em.core.constraints import Real as Real
lazy from spark_em.core.constraints import Simplex as Simplex
lazy from spark_em.core.errors import ContractError as ContractError
lazy from spark_em.core.errors import ConvergenceWarning as ConvergenceWarning
lazy from spark_em.core.errors import DataError as DataError
lazy from spark_em.core.errors import SettingError as SettingError
lazy from spark_em.core.errors import SetupError as SetupError
lazy from spark_em.core.errors import SparkEmError as SparkEmError
lazy from spark_em.core.errors import StorageError as StorageError
lazy from spark_em.core.model import Model as Model
lazy from spark_em.core.model import ModelSettings as ModelSettings
lazy from spark_em.core.records import Params as Params
lazy from spark_em.core.records import Statistics as Statistics
lazy from spark_em.core.sample import Sample as Sample
lazy from spark_em.families.binomial import Bernoulli as Bernoulli
lazy from spark_em.families.binomial import Binomial as Binomial
lazy from spark_em.families.categorical import Categorical as Categorical
lazy from spark_em.families.conjugate_prior import ConjugatePrior as ConjugatePrior
lazy from spark_em.families.exponential import Exponential as Exponential
lazy from spark_em.families.gamma import Gamma as Gamma
lazy from spark_em.families.gaussian import Gaussian as Gaussian
lazy from spark_em.families.laplace import Laplace as Laplace
lazy from spark_em.families.linear_regression import LinearRegression as LinearRegression
lazy from spark_em.families.log_normal import LogNormal as LogNormal
lazy from spark_em.families.multinomial import Multinomial as Multinomial
lazy from spark_em.families.poisson import Poisson as Poisson
lazy from spark_em.families.quantiles import exponential_from_uniform as exponential_from_uniform
lazy from spark_em.families.quantiles import laplace_from_uniform as laplace_from_uniform
lazy from spark_em.families.student_t import StudentT as StudentT
lazy from spark_em.models.factor.model import FactorAnalysis as FactorAnalysis
lazy from spark_em.models.genetics.alleles import AlleleFrequencies as AlleleFrequencies
lazy from spark_em.models.genetics.linkage import GeneticLinkage as GeneticLinkage
lazy from spark_em.models.grammar.model import Grammar as Grammar
lazy from spark_em.models.hmm.model import HiddenMarkov as HiddenMarkov
lazy from spark_em.models.irt.model import ItemResponse as ItemResponse
lazy from spark_em.models.mixed.model import MixedModel as MixedModel
lazy from spark_em.models.mixture.bayesian import BayesianGaussianMixture as BayesianGaussianMixture
lazy from spark_em.models.mixture.gaussian import GaussianMixture as GaussianMixture
lazy from spark_em.models.mixture.model import Mixture as Mixture
lazy from spark_em.models.regression.censored import CensoredRegression as CensoredRegression
lazy from spark_em.models.regression.truncated import TruncatedRegression as TruncatedRegression
lazy from spark_em.models.staged import Conditional as Conditional
lazy from spark_em.models.staged import Generalised as Generalised
lazy from spark_em.models.staged import Likelihood as Likelihood
lazy from spark_em.models.staged import StagedModel as StagedModel
lazy from spark_em.models.state_space.model import StateSpace as StateSpace
lazy from spark_em.models.tomography.geometry import parallel_beam as parallel_beam
lazy from spark_em.models.tomography.model import EmissionTomography as EmissionTomography
lazy from spark_em.optimizers.alpha import AlphaEM as AlphaEM
lazy from spark_em.optimizers.annealing import DeterministicAnnealing as DeterministicAnnealing
lazy from spark_em.optimizers.annealing import SimulatedAnnealing as SimulatedAnnealing
lazy from spark_em.optimizers.conjugate_gradient import ConjugateGradient as ConjugateGradient
lazy from spark_em.optimizers.online import OnlineEM as OnlineEM
lazy from spark_em.optimizers.online import OrderedSubsets as OrderedSubsets
lazy from spark_em.optimizers.plain import PlainEM as PlainEM
lazy from spark_em.optimizers.quasi_newton import QuasiNewton as QuasiNewton
lazy from spark_em.optimizers.squarem import Squarem as Squarem

__version__ = "0.1.0"
__all__ = sorted(name for name in globals() if not name.startswith("_"))
