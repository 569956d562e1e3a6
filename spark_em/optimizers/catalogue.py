"""The algorithms by their names on the command line and in `pyspark.ml` Params."""

from spark_em.core.settings import validate_choice
from spark_em.optimizers.alpha import AlphaEM
from spark_em.optimizers.annealing import DeterministicAnnealing, SimulatedAnnealing
from spark_em.optimizers.base import Algorithm
from spark_em.optimizers.conjugate_gradient import ConjugateGradient
from spark_em.optimizers.online import OnlineEM, OrderedSubsets
from spark_em.optimizers.plain import PlainEM
from spark_em.optimizers.quasi_newton import QuasiNewton
from spark_em.optimizers.squarem import Squarem

ALGORITHMS: dict[str, type[Algorithm]] = {
    "quasi-newton": QuasiNewton,
    "squarem": Squarem,
    "plain": PlainEM,
    "conjugate-gradient": ConjugateGradient,
    "alpha": AlphaEM,
    "online": OnlineEM,
    "ordered-subsets": OrderedSubsets,
    "deterministic-annealing": DeterministicAnnealing,
    "simulated-annealing": SimulatedAnnealing,
}


def create_algorithm(name: str | None) -> Algorithm | None:
    """Return the named algorithm with its default settings, or None if `name` is None."""
    return None if name is None else ALGORITHMS[validate_choice("algorithm", name, ALGORITHMS)]()
