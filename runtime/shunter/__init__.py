"""A tensor runtime that measures which backend is fastest for each op and size, and runs the op there.

It is a namespace of the Array API standard. Modules and members that begin with an underscore are private.
"""

import typing as _typing
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi

from shunter import _dtypes
from shunter import interop as interop
from shunter._control import cond as cond
from shunter._control import while_loop as while_loop
from shunter._errors import ArgumentError as ArgumentError
from shunter._errors import BackendUnavailableError as BackendUnavailableError
from shunter._errors import DTypeError as DTypeError
from shunter._errors import FormatError as FormatError
from shunter._errors import LimitError as LimitError
from shunter._errors import ShapeError as ShapeError
from shunter._errors import ShunterError as ShunterError
from shunter._functions.creation import *  # noqa: F403
from shunter._functions.generated import *  # noqa: F403
from shunter._functions.inspection import *  # noqa: F403
from shunter._functions.inspection import NamespaceInfo as _NamespaceInfo
from shunter._functions.layers import *  # noqa: F403
from shunter._functions.manipulation import *  # noqa: F403
from shunter._functions.quantization import *  # noqa: F403
from shunter._functions.several_results import *  # noqa: F403
from shunter._ops.gathering import NO_INDEX as NO_INDEX
from shunter._pipeline import Pipeline as Pipeline
from shunter._runtime import Runtime as Runtime
from shunter._runtime import default_runtime as default_runtime
from shunter._runtime import save as save
from shunter._tensor import API_VERSIONS as _API_VERSIONS
from shunter._tensor import Tensor as Tensor

__version__ = "0.1.0"
__array_api_version__ = _API_VERSIONS[-1]
__array_namespace_info__ = _NamespaceInfo

newaxis = None
bool = _dtypes.BOOL
int8, int16, int32, int64 = _dtypes.INT8, _dtypes.INT16, _dtypes.INT32, _dtypes.INT64
uint8, uint16, uint32, uint64 = _dtypes.UINT8, _dtypes.UINT16, _dtypes.UINT32, _dtypes.UINT64
float16, float32, float64 = _dtypes.FLOAT16, _dtypes.FLOAT32, _dtypes.FLOAT64

if _typing.TYPE_CHECKING:
    from shunter import linalg as linalg
    from shunter._client import Client as Client
else:
    __all__ = ["Client", "linalg", *(name for name in globals() if not name.startswith("_"))]

    def __getattr__(name: str) -> object:
        # These load when first used, which keeps `import shunter` quick.
        from importlib import import_module

        if name in ("Client", "linalg"):
            return import_module("shunter.linalg") if name == "linalg" else import_module("shunter._client").Client
        raise AttributeError(f"module 'shunter' has no attribute {name!r}{_hint_for(name)}")

    def __dir__() -> list[str]:
        return [*{*globals(), *__all__} - {"serving"}]  # which is only for the service


def _hint_for(name: str) -> str:
    renamed = {"array": "asarray", "concatenate": "concat", "dot": "matmul", "power": "pow", "unique": "unique_values"}
    renamed |= {
        "absolute": "abs",
        "mod": "remainder",
        "random": "random_uniform",
        "vstack": "concat",
        "hstack": "concat",
    }
    renamed |= {x: f"linalg.{x}" for x in ("diagonal", "matrix_norm", "matrix_power", "trace", "vector_norm")}
    ours = renamed.get(name, "a" + name[3:] if name.startswith("arc") else None)
    return f"; use shunter.{ours}" if ours else ""
