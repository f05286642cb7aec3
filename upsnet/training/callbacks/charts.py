"""What TensorBoard and the experiment trackers have in common."""

from abc import ABC, abstractmethod

from upsnet.training.callbacks.events import Callback, Metrics


class Chart(Callback, ABC):
    """Draws the means of the metrics, and each validation's PQ as `val_pq`, over the steps."""

    @abstractmethod
    def plot(self, step: int, values: Metrics) -> None:
        """Add one point to each named curve."""

    def on_means(self, step: int, metrics: Metrics) -> None:
        self.plot(step, metrics)

    def on_validation(self, step: int, metrics: Metrics) -> None:
        self.plot(step, {f"val_{name}": value for name, value in metrics.items() if name.startswith("pq")})
