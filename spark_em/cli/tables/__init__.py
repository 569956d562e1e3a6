"""Readers and writers of the tables that the command names."""
