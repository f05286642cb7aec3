"""Write generated aerial scenes with a few tiny vehicles each, as a data set that `data.root` takes."""

from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from pathlib import Path

from upsnet.data.scenes.aerial import write_aerial_scenes


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("root", type=Path, help="a new or empty folder")
    parser.add_argument("--train", type=int, default=120, help="training images")
    parser.add_argument("--val", type=int, default=24, help="validation images")
    parser.add_argument("--size", type=int, default=1024, help="the images' side, in pixels")
    parser.add_argument("--vehicles", type=int, default=6, help="the mean number in an image")
    parser.add_argument("--seed", type=int, default=0, help="chooses the scenes")
    args = parser.parse_args()
    if args.root.exists() and (args.root.is_file() or any(args.root.iterdir())):
        parser.error(f"{args.root} is not an empty folder. Give a new one.")
    write_aerial_scenes(**vars(args))


if __name__ == "__main__":
    main()
