"""A callback of your own: it ends the run once PQ is good enough, and keeps the curve.

python examples/good_enough_callback.py small_r18 data.root=my_export
"""

import sys

import upsnet


class GoodEnough:
    def __init__(self, pq: float) -> None:
        self.goal, self.curve = pq, dict[int, float]()

    def on_validation(self, step: int, metrics: dict[str, float]) -> bool:
        self.curve[step] = metrics["pq"]
        return metrics["pq"] >= self.goal


if __name__ == "__main__":
    callback = GoodEnough(pq=25)
    result = upsnet.train(sys.argv[1], sys.argv[2:], callbacks=[callback])
    print(result.weights, callback.curve)
