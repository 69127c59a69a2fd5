"""All that the service and the command line may use of the runtime. It is no public API.

What needs the runtime's insides is done in this package. The service keeps the transport, the queues and the disk.
"""

from shunter import (
    ArgumentError,
    BackendUnavailableError,
    DTypeError,
    FormatError,
    LimitError,
    Runtime,
    ShapeError,
    ShunterError,
    Tensor,
    __version__,
)
from shunter._dispatch.report import tuning_text
from shunter._dtypes import DTYPES, MAX_RANK, Array, DType, Shape, parse_dtype, widened_dtype
from shunter._errors import ContentError, suggest
from shunter._execution.plan_report import PlanText
from shunter._formats import (
    MEDIA_TYPES,
    ArrayHeader,
    CsvOptions,
    Document,
    Format,
    JsonValue,
    StreamedMatrix,
    TextTensor,
    UnpackBudget,
    check_size,
    checked_shape,
    format_named,
    outline_of,
    parse_input_dtype,
    private_files,
    read,
    read_path,
    save_path,
    write,
)
from shunter._formats.arrays import PIECE_BYTES, Bytes, allocate, element_bytes
from shunter._formats.csv_layout import NoNumbersError
from shunter._formats.safetensors import write_safetensors
from shunter._graph import Graph
from shunter._graph.builder import is_name, naming
from shunter._graph.types import TensorType
from shunter._layout import Layout
from shunter._native import STOP_TOKEN, Handle, StopToken
from shunter._onnx import is_onnx
from shunter._onnx.progress import LOADING_LOG
from shunter._ops import FAMILIES, OPS, find_op
from shunter._ops.base import REQUIRED, Op, Option, parse_integers
from shunter._ops.composites.manipulation import AXIS_OR_NONE
from shunter._options import Options, parse_bytes, parse_flag, parse_integer
from shunter._pipeline import Linked
from shunter._profiling.text import share_text
from shunter._table import counted, duration_text, shortened, text_table
from shunter.serving.batches import MOST_BATCH_ROWS, Batch, Batcher, Query, matmul_as_run
from shunter.serving.benchmarking import SampleRun, allowed_backends, flops_of, tune_now, wait_until_quiet
from shunter.serving.bodies import PooledBytes, is_binary_file, own_tensor, widened_bytes
from shunter.serving.calls import (
    Operand,
    Outcome,
    PreparedCall,
    ResidentRef,
    memory_limit,
    named_arrays,
    operand_names,
    ops_text,
    parse_arguments,
    prepare,
)
from shunter.serving.device_check.report import check_devices
from shunter.serving.devices import (
    Gpus,
    device_states,
    open_drivers_in_background,
    opened_apis,
    options_of,
    tuning_report,
)
from shunter.serving.fitting import Fitted
from shunter.serving.held_shard import HeldShard, options_for_holders
from shunter.serving.input_samples import sample_inputs, sample_shapes
from shunter.serving.memory import HostMemory
from shunter.serving.op_samples import sample_arguments
from shunter.serving.pipeline_files import export_linked, link_file
from shunter.serving.pipelines import StoredPipeline, named_inputs, parse_inputs
from shunter.serving.preparing import Prepared, Preparer, backend_in_place_of_blas, layouts_of
from shunter.serving.repeats import Repeat
from shunter.serving.runs import PreparedRun
from shunter.serving.sharded_matrix import Sharded
from shunter.serving.sharded_preparer import ClusterPreparer
from shunter.serving.tables import Tables
from shunter.serving.text_size import check_text_size

# fmt: off
__all__ = [  # noqa: RUF022 - by topic
    # What any program has
    "Runtime", "Tensor", "__version__", "ShunterError", "ArgumentError", "BackendUnavailableError", "DTypeError",
    "FormatError", "LimitError", "ShapeError",
    # Types
    "Array", "Bytes", "DType", "DTYPES", "Graph", "Handle", "Layout", "MAX_RANK", "Shape", "TensorType", "parse_dtype",
    "widened_dtype",
    # Errors' words
    "ContentError", "NoNumbersError", "naming", "suggest",
    # Options
    "Options", "options_of", "parse_bytes", "parse_flag", "parse_integer", "parse_integers",
    # Reading tensors
    "ArrayHeader", "UnpackBudget", "CsvOptions", "Document", "Format", "JsonValue", "MEDIA_TYPES", "outline_of",
    "StreamedMatrix", "TextTensor", "check_size", "checked_shape", "format_named", "is_binary_file", "is_onnx",
    "parse_input_dtype", "read", "read_path", "widened_bytes",
    # Writing them
    "PIECE_BYTES", "check_text_size", "element_bytes", "private_files", "save_path", "write", "write_safetensors",
    # Memory
    "HostMemory", "PooledBytes", "Tables", "allocate", "memory_limit", "own_tensor",
    # Ops
    "AXIS_OR_NONE", "FAMILIES", "OPS", "REQUIRED", "Op", "Operand", "Option", "ResidentRef", "find_op", "named_arrays",
    "operand_names", "ops_text", "parse_arguments", "sample_arguments",
    # Pipelines
    "LOADING_LOG", "Fitted", "Linked", "StoredPipeline", "export_linked", "is_name", "link_file", "named_inputs",
    "parse_inputs", "sample_inputs", "sample_shapes",
    # Running either
    "STOP_TOKEN", "Outcome", "Prepared", "PreparedCall", "PreparedRun", "Preparer", "Repeat", "StopToken",
    "backend_in_place_of_blas", "layouts_of", "prepare",
    # Batches and shards
    "MOST_BATCH_ROWS", "Batch", "Batcher", "Query", "matmul_as_run", "ClusterPreparer", "HeldShard", "Sharded",
    "options_for_holders",
    # Devices and measurements
    "Gpus", "SampleRun", "allowed_backends", "check_devices", "device_states", "flops_of", "open_drivers_in_background",
    "opened_apis", "tune_now", "tuning_report", "wait_until_quiet",
    # Text for people
    "PlanText", "counted", "duration_text", "share_text", "shortened", "text_table", "tuning_text",
]
# fmt: on
