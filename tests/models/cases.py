"""One or more small problems for every model, with data drawn by NumPy.

In each generator, `n` is the number of rows and `missing` the probability that a value is NaN.
"""

import nltk
import numpy as np
import pandas as pd
from scipy import signal, sparse
from scipy.special import expit

import spark_em as em
from spark_em.families.covariance_structures import CODES
from tests.support import draw_mixture_rows

FLAGS = [f"flag{index}" for index in range(4)]
CORRELATED = [f"score{index}" for index in range(7)]

ENGLISH_GRAMMAR = """
S -> NP VP [1.0]
NP -> Det N [0.55] | NP PP [0.15] | Name [0.3]
VP -> V NP [0.5] | VP PP [0.2] | 'sleeps' [0.2] | 'gives' NP 'to' NP [0.1]
PP -> P NP [1.0]
Det -> 'the' [0.7] | 'a' [0.3]
N -> 'dog' [0.4] | 'park' [0.35] | "o'clock" [0.25]
Name -> 'Ann' [0.6] | 'Bo' [0.4]
V -> 'sees' [0.8] | 'likes' [0.2]
P -> 'in' [0.55] | 'with' [0.45]
"""


def draw_customers(n=600, seed=0, missing=0.0):
    """Return a table of two components, with a column for each family, and each row's component."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(n) < 0.4).astype(int)
    x = rng.normal(size=n)
    offers = rng.integers(1, 12, n)
    plans = np.array(["basic", "plus", "pro"])
    plan_thresholds = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]).cumsum(axis=1)
    table = pd.DataFrame(
        {
            "visits": rng.poisson(2 + 9 * labels),
            "calls": rng.poisson(6 - 5 * labels),
            "taken": rng.binomial(offers, 0.2 + 0.55 * labels),
            "of_ten": rng.binomial(10, 0.2 + 0.55 * labels),
            **{name: (rng.random(n) < 0.15 + 0.7 * labels).astype(int) for name in FLAGS},
            "plan": plans[(rng.random((n, 1)) > plan_thresholds[labels]).sum(axis=1)],
            "region": rng.choice(["north", "south"], n),
            "wait": rng.exponential(1 + 30 * labels),
            "spend": rng.gamma(3 + 20 * labels, 2),
            "income": rng.lognormal(3 + 2 * labels, 0.4),
            "error": rng.laplace(8 * labels, 1 + labels),
            "u": 9 * labels + rng.standard_t(4, n),
            "v": -6 * labels + rng.standard_t(4, n),
            "y": np.where(labels, 1 + 3 * x, -x) + rng.normal(size=n) * 0.4,
        }
    )
    table = table.mask(rng.random(table.shape) < missing)
    scores = draw_factor_rows(n, len(CORRELATED), seed=seed + 1, missing=missing)
    table[CORRELATED] = scores + 6 * labels[:, None]
    return table.assign(x=x, offers=offers), labels


def draw_documents(n=300, words=120, seed=0):
    """Return sparse word counts (n, words) from three topics, and each row's topic."""
    rng = np.random.default_rng(seed)
    topics = rng.dirichlet(np.full(words, 0.5), 3)
    labels = rng.integers(0, 3, n)
    return sparse.csr_array(rng.multinomial(rng.integers(5, 60, n), topics[labels])), labels


def draw_lifetimes(n=500, seed=0):
    """Return positive responses, with bounds: exact, or interval, right or left censored."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=n), "group": rng.choice(["a", "b", "c"], n)})
    group_effects = np.where(table.group == "b", 0.5, 0.0)
    y = np.exp(1 + 0.4 * table.x + group_effects + 0.5 * rng.normal(size=n))
    censoring = rng.integers(0, 4, n)
    lower = np.choose(censoring, [y, np.floor(y), np.minimum(y, 4), np.where(y < 2, np.nan, y)])
    upper = np.choose(censoring, [y, np.ceil(y), np.where(y > 4, np.nan, y), np.maximum(y, 2)])
    return table.assign(y=y, lo=lower, hi=upper)


def draw_factor_rows(n=400, d=7, factors=2, seed=0, missing=0.0):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(n, factors)) @ rng.normal(size=(factors, d)) + 5
    rows += rng.normal(size=(n, d)) * rng.uniform(0.5, 1, d)
    return np.where(rng.random((n, d)) < missing, np.nan, rows)


def draw_low_rank_rows(n=300, d=10, k=2, rank=2, distance=3.0, seed=0, missing=0.0):
    """Return the rows of a mixture of factor analysers, their components, and its parameters."""
    rng = np.random.default_rng(seed)
    params = {
        "weights": np.full(k, 1 / k),
        "means": distance * rng.normal(size=(k, d)),
        "loadings": rng.normal(size=(k, d, rank)),
        "uniquenesses": rng.uniform(0.3, 1, (k, d)),
    }
    labels = rng.integers(0, k, n)
    rows = params["means"][labels] + np.sqrt(params["uniquenesses"])[labels] * rng.normal(
        size=(n, d)
    )
    rows += np.matvec(params["loadings"][labels], rng.normal(size=(n, rank)))
    return np.where(rng.random((n, d)) < missing, np.nan, rows), labels, params


def draw_item_responses(n=800, items=7, grades=2, guessing=0.0, seed=0, missing=0.0):
    """Return responses (n, items) from 0 to `grades - 1`, and each row's ability."""
    rng = np.random.default_rng(seed)
    abilities = rng.normal(size=n)
    slopes = rng.uniform(0.8, 1.8, items)
    intercepts = rng.normal(size=(items, 1)) + (grades - 2) / 2 - np.arange(grades - 1)
    probabilities = expit(abilities[:, None, None] * slopes[:, None] + intercepts)
    rows = (rng.random((n, items, 1)) < guessing + (1 - guessing) * probabilities).sum(axis=2)
    return np.where(rng.random(rows.shape) < missing, np.nan, rows), abilities


def draw_sequences(seed=0, missing=0.0):
    """Return the shuffled steps of 60 sequences of many lengths.

    `x`, `count` and `page` depend on a persistent binary state; `a` and `b` on an AR(1) level.
    """
    rng = np.random.default_rng(seed)
    ids = np.repeat(np.arange(60), rng.integers(1, 40, 60))
    n = len(ids)
    states = (rng.random(n) < 0.15).cumsum() % 2
    levels = signal.lfilter([1], [1, -0.8], rng.normal(size=n))
    table = pd.DataFrame(
        {
            "x": rng.normal(4 * states),
            "count": rng.poisson(2 + 5 * states),
            "page": np.where(rng.random(n) < 0.2 + 0.5 * states, "shop", "home"),
            "a": levels + rng.normal(size=n),
            "b": 3 - 2 * levels + rng.normal(size=n),
        }
    )
    table = table.mask(rng.random(table.shape) < missing).assign(id=ids, t=np.arange(n))
    return table.sample(frac=0.95, random_state=0).reset_index(drop=True)


def draw_pupils(n=500, seed=0, schools=25):
    """Return pupils in classes within schools, crossed with years. `w` has no effect."""
    rng = np.random.default_rng(seed)
    school = rng.integers(0, schools, n)
    class_index = rng.integers(0, 3, n)
    year = rng.integers(0, 8, n)
    x = rng.normal(1, 1, n)
    w = rng.normal(size=n)
    intercepts, slope_noise = rng.normal(size=(2, schools))
    slopes = 0.6 * (intercepts + slope_noise)
    class_effects = 0.7 * rng.normal(size=(schools, 3))
    year_effects = 0.5 * rng.normal(size=8)
    y = 2 + x + intercepts[school] + slopes[school] * x + class_effects[school, class_index]
    y += year_effects[year] + rng.normal(size=n)
    columns = {"y": y, "x": x, "w": w, "school": school, "year": 2000 + year}
    return pd.DataFrame({**columns, "class": np.array(["a", "b", "c"])[class_index]})


def draw_herd(n=220, founders=12, seed=0):
    """Return records of all animals but the founders, and the pedigree. Some dams are unknown."""
    rng = np.random.default_rng(seed)
    unknown = n
    breeding_values = np.zeros(n + 1)
    rows = []
    for animal in range(n):
        sire = unknown
        dam = unknown
        if animal >= founders:
            sire, dam = rng.integers(max(animal - 40, 0), animal, 2)
        if rng.random() < 0.1:
            dam = unknown
        parent_mean = (breeding_values[sire] + breeding_values[dam]) / 2
        breeding_values[animal] = parent_mean + rng.normal() * 0.75
        rows.append([None if index == unknown else f"a{index}" for index in (animal, sire, dam)])
    pedigree = pd.DataFrame(rows, columns=["id", "sire", "dam"])
    x = rng.normal(size=n)
    y = x + breeding_values[:n] + rng.normal(size=n)
    return pd.DataFrame({"animal": pedigree.id, "x": x, "y": y})[founders:], pedigree


def draw_scan(seed=0):
    """Return the system matrix of a 6 × 6 image, and the bins' columns. Some counts are missing."""
    rng = np.random.default_rng(seed)
    system = em.parallel_beam(6, 16, 9)
    transmission, scatter = rng.uniform(0.3, 1, (2, system.shape[0]))
    counts = rng.poisson(transmission * (system @ rng.gamma(2, 20, 36)) + scatter)
    counts = np.where(rng.random(len(counts)) < 0.05, np.nan, counts)
    return system, {"counts": counts, "scatter": scatter, "through": transmission}


def draw_sentences(n, seed=0):
    rng = np.random.default_rng(seed)
    grammar = nltk.PCFG.fromstring(ENGLISH_GRAMMAR)

    def draw_words(symbol):
        if isinstance(symbol, str):
            return [symbol]
        rules = grammar.productions(symbol)
        index = rng.choice(len(rules), p=[rule.prob() for rule in rules])
        return [word for child in rules[index].rhs() for word in draw_words(child)]

    return [" ".join(draw_words(grammar.start())) for _ in range(n)]


ROWS = draw_mixture_rows(distance=4.0)[0]
INCOMPLETE_ROWS = draw_mixture_rows(distance=4.0, missing=0.15)[0]
CUSTOMERS = draw_customers()[0]
INCOMPLETE_CUSTOMERS = draw_customers(missing=0.1)[0]
LIFETIMES = draw_lifetimes()
SEQUENCES = draw_sequences(missing=0.1)
SEQUENCE_OPTIONS = {"sequence": "id", "order": "t"}
_HERD, _PEDIGREE = draw_herd()
_SYSTEM, _BIN_COLUMNS = draw_scan()

FAMILIES = {
    "poisson": em.Poisson(["visits", "calls"]),
    "bernoulli": em.Bernoulli(FLAGS),
    "binomial": em.Binomial("of_ten", 10),
    "binomial with a trials column": em.Binomial("taken", "offers"),
    "categorical": em.Categorical(["plan", "region", *FLAGS]),
    "exponential": em.Exponential("wait"),
    "gamma": em.Gamma(["spend", "income"]),
    "log-normal": em.LogNormal(["spend", "income"]),
    "laplace": em.Laplace(["error", "u"]),
    "student": em.StudentT(["u", "v"]),
    "student with fixed df": em.StudentT(["u", "v"], 4, "diag"),
    "low-rank gaussian": em.Gaussian(CORRELATED, "low-rank", rank=2),
    "regression": em.LinearRegression("y ~ x + I(x**2)"),
    "product": [
        em.LinearRegression("y ~ x"),
        em.Poisson("visits"),
        em.Categorical("plan"),
        em.Exponential("wait"),
        em.Gaussian(["u", "v"]),
    ],
}
EMISSIONS = [em.Gaussian("x"), em.Poisson("count"), em.Categorical("page")]

GAUSSIAN_CASES = {
    "one column": (em.GaussianMixture(2), ROWS[:, 0]),
    **{code: (em.GaussianMixture(3, covariance=code), ROWS) for code in CODES},
    **{
        f"{code} with missing values": (em.GaussianMixture(3, covariance=code), INCOMPLETE_ROWS)
        for code in CODES
    },
    "prior": (em.GaussianMixture(3, prior=True), INCOMPLETE_ROWS),
    "diagonal prior": (em.GaussianMixture(3, None, "VEI", em.ConjugatePrior(dof=9)), ROWS),
    "dirichlet process": (em.BayesianGaussianMixture(3), INCOMPLETE_ROWS),
    "dirichlet": (em.BayesianGaussianMixture(3, covariance="diag", weight_prior="dirichlet"), ROWS),
}

#: Models of independent rows.
CASES = {
    **GAUSSIAN_CASES,
    **{name: (em.Mixture(family, 2), CUSTOMERS) for name, family in FAMILIES.items()},
    **{
        f"{name} with missing values": (em.Mixture(family, 2), INCOMPLETE_CUSTOMERS)
        for name, family in FAMILIES.items()
    },
    "low-rank": (em.GaussianMixture(2, CORRELATED, "low-rank", rank=2), CUSTOMERS),
    "sparse counts": (em.Mixture(em.Multinomial(), 3), draw_documents()[0]),
    "dense counts": (em.Mixture(em.Multinomial(), 3), draw_documents(words=6)[0].toarray()),
    "linkage": (em.GeneticLinkage(), np.repeat(["AB", "Ab", "aB", "ab"], [125, 18, 20, 34])),
    "alleles": (em.AlleleFrequencies.abo(), np.repeat(["A", "B", "AB", "O"], [186, 38, 13, 284])),
    "censored": (em.CensoredRegression("~ x + group", "lo", "hi"), LIFETIMES),
    "censored logs": (em.CensoredRegression("~ x * group", "lo", "hi", log=True), LIFETIMES),
    "tobit": (em.CensoredRegression("y ~ x", lower=2, upper=6), LIFETIMES),
    "truncated": (em.TruncatedRegression("y ~ x", upper=5), LIFETIMES[LIFETIMES.y < 5]),
    "truncated logs": (
        em.TruncatedRegression("y ~ x + group", 2, log=True),
        LIFETIMES[LIFETIMES.y > 2],
    ),
    "factors": (em.FactorAnalysis(2), draw_factor_rows()),
    "factors with missing values": (em.FactorAnalysis(2), draw_factor_rows(missing=0.15)),
    "ppca": (em.FactorAnalysis(2, noise="isotropic"), draw_factor_rows(missing=0.15)),
    **{
        form: (em.ItemResponse(form), draw_item_responses(missing=0.1)[0])
        for form in ("Rasch", "1PL", "2PL")
    },
    "3PL": (em.ItemResponse("3PL"), draw_item_responses(guessing=0.2)[0]),
    "graded": (
        em.ItemResponse("graded"),
        np.minimum(draw_item_responses(grades=4, missing=0.1)[0], [3, 3, 3, 3, 3, 3, 2]),
    ),
}

_SEQUENCE_MODELS = {
    "markov": em.HiddenMarkov(EMISSIONS, 2, **SEQUENCE_OPTIONS),
    "markov with a prior": em.HiddenMarkov(
        em.StudentT("x", 5), 2, transition_prior=3, **SEQUENCE_OPTIONS
    ),
    "markov with laplace emissions": em.HiddenMarkov(em.Laplace("x"), 2, **SEQUENCE_OPTIONS),
    "local level": em.StateSpace.local_level("a", **SEQUENCE_OPTIONS),
    "ar1": em.StateSpace.noisy_ar1(
        "b", offset="free", initial_covariance="process", **SEQUENCE_OPTIONS
    ),
    "two sensors": em.StateSpace(
        1,
        ["a", "b"],
        offset="free",
        process_noise=1,
        measurement_noise="diagonal",
        **SEQUENCE_OPTIONS,
    ),
}
SEQUENCE_CASES = {name: (model, SEQUENCES) for name, model in _SEQUENCE_MODELS.items()}
SEQUENCE_CASES["markov with low-rank emissions"] = (
    em.HiddenMarkov(FAMILIES["low-rank gaussian"], 2, **SEQUENCE_OPTIONS),
    INCOMPLETE_CUSTOMERS[CORRELATED].assign(id=CUSTOMERS.index // 10, t=CUSTOMERS.index),
)

#: Models whose rows are not plain numbers, or not independent.
SPECIAL_CASES = {
    "mixed": (em.MixedModel("y ~ x + (x | school) + (1 | year)"), draw_pupils()),
    "animal": (em.MixedModel("y ~ x + (1 | animal)", pedigree=_PEDIGREE), _HERD),
    "tomography": (
        em.EmissionTomography((6, 6), background="scatter", attenuation="through"),
        em.detector_bins(_SYSTEM, **_BIN_COLUMNS),
    ),
    "grammar": (em.Grammar(ENGLISH_GRAMMAR), pd.DataFrame({"sentence": draw_sentences(200)})),
}
