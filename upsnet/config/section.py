"""The base class and field types of all config sections."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _no_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _as_sequence(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Count = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_no_booleans)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_no_booleans)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_no_booleans)]
Weight = Annotated[float, Field(ge=0), BeforeValidator(_no_booleans)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_no_booleans)]
OneOrMany = BeforeValidator(_as_sequence)  # lets `sizes=800` stand for `sizes=[800]`


class Section(BaseModel):
    """A frozen group of settings. The first paragraph of a field's docstring is its entry in the config reference."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )
