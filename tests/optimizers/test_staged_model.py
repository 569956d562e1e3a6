"""Declared stages reach the optimum, and the optional methods of a staged model take effect."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize_scalar
from scipy.special import digamma, gammaln

import spark_em as em
from tests.support import assert_params_close, to_spark

pytestmark = pytest.mark.filterwarnings("ignore::spark_em.ConvergenceWarning")

ROWS = 2 + 3 * np.random.default_rng(0).standard_t(5, 500)


def update_center(totals, params):
    return {"center": totals.ux / totals.u}


def sum_weighted_squares(totals, params):
    return totals.uxx - 2 * params.center * totals.ux + params.center**2 * totals.u


def update_scale(totals, params):
    return {"scale": np.sqrt(sum_weighted_squares(totals, params) / totals.n)}


def compute_expected_df_terms(totals, params):
    half_df = params.df / 2
    normalizer = half_df * np.log(half_df) - gammaln(half_df)
    return totals.n * normalizer + half_df * (totals.log_u - totals.u)


@dataclass(frozen=True)
class StagedT(em.StagedModel):
    """Student's t, whose `df` has no closed form. u is the latent precision of the value x."""

    ecme: bool = False

    def constraints(self, width):
        return {"center": em.Real(), "scale": em.Positive(), "df": em.Positive()}

    def starts(self, sample, rng, initial_params):
        yield em.Params(center=0, scale=1, df=10)

    def score(self, params, block, outputs):
        x = block.values[0]
        return {"log_density": stats.t.logpdf(x, params.df, params.center, params.scale)}

    def expectations(self, params, block):
        x = block.values[0]
        shape = (params.df + 1) / 2
        u = 2 * shape / (params.df + ((x - params.center) / params.scale) ** 2)
        terms = {
            "n": np.ones(len(x)),
            "u": u,
            "ux": u * x,
            "uxx": u * x**2,
            "log_u": np.log(u / shape) + digamma(shape),
            "log_likelihood": self.score(params, block, [])["log_density"],
        }
        return em.Statistics(**{name: values @ block.weights for name, values in terms.items()})

    def stages(self):
        if self.ecme:
            df_stage = em.Likelihood("df")
        else:
            df_stage = em.Generalised(compute_expected_df_terms, "df")
        return [em.Conditional(update_center), em.Conditional(update_scale), df_stage]


class StagedTWithHooks(StagedT):
    def gradient(self, totals, params):
        half_df = params.df / 2
        return em.Params(
            center=(totals.ux - params.center * totals.u) / params.scale**2,
            scale=sum_weighted_squares(totals, params) / params.scale**3 - totals.n / params.scale,
            df=(totals.n * (np.log(half_df) + 1 - digamma(half_df)) + totals.log_u - totals.u) / 2,
        )

    def draw(self, params, rows, rng):
        rows.values[0] = params.center + params.scale * rng.standard_t(params.df, len(rows))

    def check(self, block, errors):
        errors.add_invalid_values(["x"], block.values, block.values > 1e6, "it is too large")


class StagedTWithPrior(StagedT):
    def log_prior(self, params):
        return -2 * float(params.df)


def test_stages_reach_optimum_and_ecme_needs_fewer_passes():
    expected = stats.t.logpdf(ROWS, *stats.t.fit(ROWS)).sum()
    expected_scale = stats.t.fit(ROWS, 4, fdf=4, floc=0)[2]
    generalized_fit = em.fit(StagedT(ecme=False), ROWS, algorithm=em.PlainEM())
    ecme_fit = em.fit(StagedT(ecme=True), ROWS, algorithm=em.PlainEM())
    for fit in (generalized_fit, ecme_fit):
        assert isinstance(fit.model, em.Model)
        assert fit.log_likelihood == pytest.approx(expected, abs=1e-5)
        assert len(em.check_model(fit.model, ROWS)) == 5
        restricted = em.fit(fit.model, ROWS, fixed={"center": 0, "df": 4})
        assert restricted.params.scale == pytest.approx(expected_scale, 1e-4)
    assert ecme_fit.passes < generalized_fit.passes / 2


def test_gradient_is_used_only_if_defined():
    with pytest.raises(em.SettingError, match=r"^StagedT has no gradient"):
        em.fit(StagedT(), ROWS, algorithm=em.QuasiNewton())
    fit = em.fit(StagedTWithHooks(), ROWS, algorithm=em.QuasiNewton())
    expected = em.fit(StagedT(), ROWS)
    assert_params_close(fit.params, expected.params, 1e-3)
    assert_params_close(fit.standard_errors(), expected.standard_errors(), 1e-2)


def test_draw_and_check_take_effect():
    assert len(em.check_model(StagedTWithHooks(), ROWS)) == 7
    with pytest.raises(em.DataError, match="it is too large"):
        em.fit(StagedTWithHooks(), np.append(ROWS, 1e7))


def test_likelihood_stage_includes_the_prior():
    def compute_loss(df):
        return 2 * df - stats.t.logpdf(ROWS, df, 2, 3).sum()

    expected = minimize_scalar(compute_loss, bounds=(1, 20))
    fit = em.fit(StagedTWithPrior(ecme=True), ROWS, fixed={"center": 2, "scale": 3})
    assert fit.params.df == pytest.approx(expected.x, 1e-4)
    assert fit.history[-1] == pytest.approx(-expected.fun)


def test_locally_defined_staged_model_runs_on_spark(spark):
    @dataclass(frozen=True)
    class Rate(em.StagedModel):
        def constraints(self, width):
            return {"rate": em.Positive()}

        def starts(self, sample, rng, initial_params):
            yield em.Params(rate=1)

        def score(self, params, block, outputs):
            return {"log_density": np.log(params.rate) - params.rate * block.values[0]}

        def expectations(self, params, block):
            log_densities = self.score(params, block, [])["log_density"]
            return em.Statistics(log_likelihood=log_densities @ block.weights)

        def log_prior(self, params):
            return -float(params.rate)

        def stages(self):
            return [em.Likelihood("rate")]

    values = np.abs(ROWS)
    fit = em.fit(Rate(), to_spark(spark, values, 2), distributed=True)
    assert fit.params.rate == pytest.approx(len(values) / (values.sum() + 1), 1e-5)
