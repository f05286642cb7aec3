"""What a model file must state for its tensors to have a meaning."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from pydantic import TypeAdapter

from upsnet.config import Config
from upsnet.config.changes import is_fixed_by_training, settings
from upsnet.config.loading import updated
from upsnet.errors import InputError
from upsnet.structures.categories import Categories, Category


@dataclass(frozen=True)
class ModelSpec:
    """The input, backbone, neck, heads and categories of a model, and nothing about training or paths.

    A key that an older file lacks takes its default, so the default of a new key must be what came before it. Renaming
    or dropping one takes an entry in storage/migrations.py.
    """

    network: dict[str, Any]  # the config's keys that cannot change after training, dotted
    categories: Categories

    @classmethod
    def of(cls, config: Config, categories: Categories) -> Self:
        return cls(_network(config), categories)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        members = TypeAdapter(tuple[Category, ...]).validate_python(record["categories"])
        return cls(dict(record["network"]), Categories(members))

    def to_record(self) -> dict[str, Any]:
        return {"network": self.network, "categories": [asdict(category) for category in self.categories]}

    def applied_to(self, config: Config, source: str) -> Config:
        """`config` with this network. Any key or value that this release does not know is refused."""
        known = {key for key in settings(config) if key.startswith("model.")}
        if unknown := sorted(self.network.keys() - known):
            raise InputError(f"{source}: its network has `{unknown[0]}`, which this upsnet lacks. Upgrade it.")
        return updated(config, _network(Config()) | self.network | {"auto": config.auto}, source)


def _network(config: Config) -> dict[str, Any]:
    return {key: value for key, value in settings(config).items() if is_fixed_by_training(key)}
