"""Algorithms that choose the next parameters to evaluate, by ask and tell. They read no data."""
