"""The subcommands. Each checks that its outputs are writable before it reads any row."""
