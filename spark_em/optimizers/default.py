"""The algorithm that is used when the user names none."""

from spark_em.optimizers.base import Algorithm
from spark_em.optimizers.problem import Problem
from spark_em.optimizers.quasi_newton import QuasiNewton
from spark_em.optimizers.squarem import Squarem


def select_default_algorithm(problem: Problem) -> Algorithm:
    return QuasiNewton() if problem.has_gradient else Squarem()
