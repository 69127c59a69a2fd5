"""The JSON that several routes share, for the API's docs. Tensors never pass through these models."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, RootModel, WithJsonSchema

from shunter.serving import DTYPES
from shunter_service.store import NAME

NAME_SCHEMA = {"type": "string", "pattern": f"^{NAME.pattern}$"}
DTYPE_SCHEMA = {"type": "string", "enum": [dtype.name for dtype in DTYPES]}
StoredName = Annotated[str, WithJsonSchema(NAME_SCHEMA)]
DTypeName = Annotated[str, WithJsonSchema(DTYPE_SCHEMA)]
JsonObject = dict[str, Any]


class ErrorAnswer(BaseModel):
    error: str
    code: str


class Numbers(RootModel[float | bool | Literal["NaN", "Infinity", "-Infinity"] | list["Numbers"]]):
    """A number, or nested lists of them."""


class FlatTensor(BaseModel):
    shape: list[int] | None = None
    dtype: DTypeName | None = None
    data: Numbers


class TensorRef(BaseModel):
    ref: StoredName


class TensorJson(RootModel[Numbers | FlatTensor | TensorRef]):
    """Nested lists, flat row-major data with a shape, or a resident tensor."""


class ResidentInfo(BaseModel):
    name: StoredName
    shape: list[int]
    dtype: DTypeName
    bytes: int
    version: int
    location: list[str]
    shards: list[JsonObject] = []
    row: Annotated[int | None, Field(description="The first row that a PATCH wrote.")] = None
    notes: list[str] = []


class NotLoaded(BaseModel):
    name: StoredName
    error: str


class Deleted(BaseModel):
    deleted: StoredName
