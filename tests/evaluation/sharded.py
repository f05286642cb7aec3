"""Evaluates each data set under a folder on real ranks, each with an output folder of its own."""

import json
import sys
from pathlib import Path

from tests.evaluation.helpers import Copyist, evaluate, validation
from upsnet.distributed.job import join

if __name__ == "__main__":
    with join() as cluster:
        for folder in sorted(Path(sys.argv[1]).iterdir()):
            split = validation(folder / "data", val_split="val")
            predictor = Copyist(split, sloppy=True)
            metrics = evaluate(predictor, split, folder / f"eval{cluster.rank}", cluster)
            (folder / f"rank{cluster.rank}.json").write_text(json.dumps([metrics, predictor.calls]))
