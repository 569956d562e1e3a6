"""Learn from unparsed sentences how often each rule of a grammar is used, and parse with that."""

import re
from pathlib import Path

import spark_em as em

rules = (Path(__file__).parent / "data" / "english.pcfg").read_text()
probabilities = [float(probability) for probability in re.findall(r"\[(.*?)\]", rules)]
corpus = em.Fit.given(em.Grammar(rules), {"probabilities": probabilities}).sample(20_000)

# Without their probabilities, the rules of each symbol start equally likely.
fit = em.fit(em.Grammar(re.sub(r"\[.*?\]", "", rules)), corpus)
print(fit.summary())
print(f"largest error of a probability {abs(fit.params.probabilities - probabilities).max():.3f}")
print(*fit.predict(["Ann sees the dog with a telescope"]))
