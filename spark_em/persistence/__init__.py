"""Stored formats, with their explicit schemas and migrations, and the stores that hold them."""
