"""Item response theory: Rasch, 1PL, 2PL, 3PL and graded responses."""
