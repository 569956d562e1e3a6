"""The public facade: `fit`, `select`, `load`, and the objects that they return."""
