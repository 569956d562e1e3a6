"""The settings `covariance` and `rank` of a Gaussian family."""

from spark_em.core.errors import SettingError
from spark_em.core.settings import validate_choice, validate_integer
from spark_em.families.covariance_structures import STRUCTURE_NAMES

LOW_RANK = "low-rank"
COVARIANCE_NAMES = (*STRUCTURE_NAMES, LOW_RANK)
RANK_HELP = "the number of factors in each low-rank covariance"


def validate_rank(covariance: object, rank: object) -> int | None:
    """Validate both settings, and return `rank`, which only a low-rank covariance has."""
    if validate_choice("covariance", covariance, COVARIANCE_NAMES) != LOW_RANK:
        if rank is not None:
            raise SettingError(
                f'rank={rank!r} needs covariance="{LOW_RANK}"; got covariance="{covariance}"'
            )
        return None
    if rank is None:
        raise SettingError(f'covariance="{LOW_RANK}" needs rank, the number of factors')
    return validate_integer("rank", rank)
