"""The gpu-pe command: one module for each subcommand."""
