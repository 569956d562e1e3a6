"""From encoded rows to an estimate: the data summary, the multistart search and the full passes."""
