"""Where blocks are stored, and how a task is summed over them."""
