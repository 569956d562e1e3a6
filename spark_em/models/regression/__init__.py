"""Censored and truncated normal regression."""
