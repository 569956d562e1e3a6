"""What follows a fit: scoring, simulation, standard errors, the bootstrap, selection, updates."""
