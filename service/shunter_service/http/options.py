"""The options that routes take. Tensors never pass through these models."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from shunter.serving import ArgumentError, CsvOptions, suggest
from shunter_service.store import NAME


class RouteOptions(BaseModel):
    """A route takes these as `Annotated[..., Query()]`. An unknown one is an error that suggests a known one."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        for name in values:
            if name not in cls.model_fields:
                raise unknown_field(name, cls.model_fields)
        return values


class ReadingOptions(RouteOptions):
    header: Annotated[bool | None, Field(description="Whether a CSV file's first row is a header.")] = None
    delimiter: Annotated[str | None, Field(description="A CSV file's delimiter: a character, tab or space.")] = None
    decimal: Annotated[Literal[".", ","] | None, Field(description="A CSV file's decimal mark.")] = None
    index: Annotated[
        bool | Annotated[int, Field(ge=0, le=999)] | None,
        Field(description="Whether a CSV file's first column labels the rows, or how many columns do."),
    ] = None
    input_dtype: Annotated[str | None, Field(description="The dtype that text is read as.")] = None

    def csv(self) -> CsvOptions:
        return CsvOptions.parse(header=self.header, delimiter=self.delimiter, decimal=self.decimal, index=self.index)


class CallOptions(ReadingOptions):
    backend: Annotated[str | None, Field(description="auto, gpu, a device or a backend.")] = None
    explain: Annotated[bool, Field(description="Adds the dispatcher's decision, or the plan, to the answer.")] = False
    store: Annotated[
        str | None,
        Field(description="Keeps the result resident under this name, and leaves it out.", pattern=f"^{NAME.pattern}$"),
    ] = None


def run_option_names(inputs: Collection[str]) -> list[str]:
    """The options of a pipeline's run. `index` is a likely name for an input, which then wins."""
    return [name for name in CallOptions.model_fields if name != "index" or name not in inputs]


class RowOptions(RouteOptions):
    row: Annotated[int | None, Field(description="The first row.", ge=0)] = None
    count: Annotated[int | None, Field(description="The most rows to give.", ge=0)] = None


class PatchOptions(ReadingOptions):
    row: Annotated[int | None, Field(description="The first row to write; by default the end.", ge=0)] = None
    rows: Annotated[str | None, Field(description="Each row to write, such as 3,17.", pattern=r"\d")] = None


Model = TypeVar("Model", bound=RouteOptions)


def unknown_field(name: str, known: Iterable[str]) -> ArgumentError:
    return ArgumentError(f"{name!r:.80} is an unknown field; {suggest(name, known)}")


def by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for name, value in pairs:
        if name in values:
            raise ArgumentError(f"{name!r:.80} is given twice")
        values[name] = value
    return values


def validate(model: type[Model], values: Mapping[str, Any]) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise option_error(error.errors()) from None


def option_error(errors: Sequence[Mapping[str, Any]]) -> ArgumentError:
    """Says the first of pydantic's errors."""
    first = errors[0]
    if isinstance(own := first.get("ctx", {}).get("error"), ArgumentError):
        return own
    # A union has an error for each of its members.
    wanted = "; or ".join(each["msg"] for each in errors if each["loc"][0] == first["loc"][0])
    return ArgumentError(f"{first['loc'][0]}: {wanted}, not {first['input']!r:.80}")
