"""Hidden Markov models with any family as their emission distribution."""
