"""Write generated scenes of thin, crossing curves on cluttered ground, as a data set that `data.root` takes."""

import argparse
from pathlib import Path

from upsnet.data.scenes.curves import write_curve_scenes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a new folder, which gets 200 training and 40 validation images")
    parser.add_argument("--seed", type=int, default=0, help="chooses the scenes")
    args = parser.parse_args()
    if args.root.exists():
        parser.error(f"{args.root} exists. Give a new folder.")
    write_curve_scenes(args.root, train=200, val=40, size=512, seed=args.seed)


if __name__ == "__main__":
    main()
