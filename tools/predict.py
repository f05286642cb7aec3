"""The same as `upsnet predict`."""

import sys

from upsnet.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
