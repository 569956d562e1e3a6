"""Text, HTML and plot primitives. This package knows no model."""
