"""Emission tomography."""
