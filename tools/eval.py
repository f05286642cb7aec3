"""The same as `upsnet eval`."""

import sys

from upsnet.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
