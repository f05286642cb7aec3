"""`python -m upsnet` is the `upsnet` command."""

import sys

from upsnet.cli import main

if __name__ == "__main__":
    sys.exit(main())
