"""llama.cpp through its C interface, and its files of the model."""

import ctypes
import json
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from benchmarks.models.files import FOLDER

FORMATS = {16: "F16", 8: "Q8_0", 4: "Q4_0"}
_QUIET = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_QUIET, None)


def model_file(bits: int) -> Path:
    path = FOLDER / f"smollm2-{FORMATS[bits]}.gguf"
    if path.exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    if bits == 16:
        _write_gguf(draft)
    else:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{FORMATS[bits]}")
        if llama_cpp.llama_model_quantize(bytes(model_file(16)), bytes(draft), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not write {draft}")
    return draft.replace(path)


def _write_gguf(path: Path) -> None:
    """Without a vocabulary, since it is given tokens."""
    import gguf
    from huggingface_hub import hf_hub_download

    import shunter
    from examples.generate import MODEL

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    width = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(width)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in shunter.default_runtime().load(hf_hub_download(MODEL, "model.safetensors")).items():
        array = tensor.numpy()
        if "q_proj" in name or "k_proj" in name:  # It turns neighbours, where Hugging Face's files pair the halves.
            array = array.reshape(-1, 2, width // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), array.astype("float16" if array.ndim > 1 else "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    def __init__(self, bits: int, capacity: int, threads: int, flash_attention: bool) -> None:
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(model_file(bits)), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = capacity, threads, threads
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._batch = llama_cpp.llama_batch_init(capacity, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.weight_bytes = llama_cpp.llama_model_size(model)

    def logits(self, ids: Sequence[int], start: int, of_all: bool = False) -> NDArray[np.float32]:
        """After the last token, or after each."""
        batch = self._batch
        if not start:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch.n_tokens = len(ids)
        for at, token in enumerate(ids):
            batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = token, start + at, 1, 0
            batch.logits[at] = of_all or at == len(ids) - 1
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        shape = (len(ids), self._vocabulary) if of_all else (self._vocabulary,)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
