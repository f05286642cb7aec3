"""The classes of a data set or a model. This needs no torch, so an exported model can use it too."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

VOID = -1  # the class of pixels that have none


@dataclass(frozen=True)
class Category:
    id: int  # as in the user's files; results carry it
    name: str
    isthing: bool
    color: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class Categories:
    """The classes of a data set, stuff first and then things. A class is an index into this sequence."""

    members: tuple[Category, ...]

    def __post_init__(self) -> None:
        if any(category.isthing for category in self.members[: self.num_stuff]):
            raise ValueError("stuff categories must come before things")

    @cached_property
    def num_stuff(self) -> int:
        return sum(not category.isthing for category in self.members)

    @property
    def num_things(self) -> int:
        return len(self) - self.num_stuff

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Category]:
        return iter(self.members)

    def __getitem__(self, index: int) -> Category:
        return self.members[index]
