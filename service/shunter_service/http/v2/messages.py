"""The protocol's JSON, for the API's docs."""

from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt

from shunter_service.http.json_models import JsonObject, Numbers
from shunter_service.http.v2.datatypes import SENT


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(BaseModel):
    name: str
    datatype: Annotated[str, Field(json_schema_extra={"enum": list(SENT)})]
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ModelConfig(BaseModel):
    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[JsonObject]
    output: list[JsonObject]


class ModelReadiness(BaseModel):
    name: str
    ready: bool


class IndexBody(BaseModel):
    ready: bool = False


class IndexEntry(BaseModel):
    name: str
    version: str
    state: str
    reason: str


class InferenceTensor(TensorMetadata):
    data: Numbers | None = None
    parameters: dict[str, NonNegativeInt] = Field(default={}, description="binary_data_size, in place of data.")


class WantedOutput(BaseModel):
    name: str
    parameters: Annotated[dict[str, bool], Field(description="binary_data.")] = {}


class InferenceBody(BaseModel):
    id: str | None = None
    inputs: list[InferenceTensor]
    outputs: list[WantedOutput] = []
    parameters: Annotated[JsonObject, Field(description="binary_data_output and backend.")] = {}


class InferenceAnswer(BaseModel):
    id: str | None = None
    model_name: str
    model_version: str
    parameters: dict[str, str]
    outputs: list[InferenceTensor]
