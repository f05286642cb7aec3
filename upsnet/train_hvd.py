"""Train UPSNet: `horovodrun -np 8 python upsnet/train_hvd.py --cfg EXPERIMENT [key=value ...]`, or under `torchrun`."""

import sys

from upsnet.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
