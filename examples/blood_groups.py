"""ABO allele frequencies among 521 ulcer patients (Clarke et al., 1959), by gene counting."""

import pandas as pd

import spark_em as em

patients = pd.DataFrame({"group": ["A", "B", "AB", "O"], "count": [186, 38, 13, 284]})
fit = em.fit(em.AlleleFrequencies.abo("group"), patients, weights="count")

errors = fit.standard_errors().frequencies
for allele, frequency, error in zip(fit.model.alleles, fit.params.frequencies, errors, strict=True):
    print(f"{allele}: {frequency:.4f} ± {error:.4f}")
