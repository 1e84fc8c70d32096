"""The subcommands.

Each module has a docstring, which is its help text, `add_arguments(parser)`, and
`run_command(arguments)`, which returns a `Report`. Slow imports go inside `run_command`, so that
`--help` does not load them.
"""
