"""Portfolio risk from return histories with missing values, by a mixture with k = 1.

The returns are simulated. Two funds were launched late, and the small caps are not quoted when the
index moves sharply, so the days on which all have a price are few and unusually calm.
"""

import numpy as np
import pandas as pd

import spark_em as em

rng = np.random.default_rng(7)
day_count = 2500
betas = {"index": 1.0, "bonds": -0.2, "growth": 1.4, "new fund": 1.1, "small caps": 1.2}
market = rng.normal(0, 1.2, day_count)
true_returns = pd.DataFrame(
    {name: beta * market + rng.normal(0, 0.4, day_count) for name, beta in betas.items()}
)
returns = true_returns.copy()
returns.loc[:1200, "growth"] = np.nan
returns.loc[:1800, "new fund"] = np.nan
returns.loc[returns["index"].abs() > 1.3, "small caps"] = np.nan

fit = em.fit(em.GaussianMixture(k=1), returns)

holdings = np.full(len(betas), 1 / len(betas))
covariances = {
    "had nothing been missing": true_returns.cov().to_numpy(),
    "EM": fit.params.covariances[0],
    "complete days only": returns.dropna().cov().to_numpy(),
    "missing values filled with means": returns.fillna(returns.mean()).cov().to_numpy(),
}
print("Daily volatility of an equally weighted portfolio")
for method, covariance in covariances.items():
    print(f"  {method}: {np.sqrt(holdings @ covariance @ holdings):.2f}%")
print("\nThe first days, with missing values filled by their conditional means")
print(fit.impute(returns).head(3).round(2))
