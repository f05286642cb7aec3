"""The commands. They parse arguments, set up the process and print; the library does none of that.

Each module has a `SUMMARY`, `add_arguments(parser)` and `run(args)`, which returns an exit code or None. It imports the
library only inside `run`, because torch takes seconds to import and `--help` should not. Before that, it calls
`arguments.check_settings`. A module may also state `MEMORY_ADVICE`, which says what to do when memory runs out.
"""
