"""Each model's ONNX file. `make models` runs this to export those that cannot be downloaded."""

from pathlib import Path

import platformdirs

FOLDER = platformdirs.user_cache_path("shunter") / "benchmark-models"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DOWNLOADS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def export(path, model, run, inputs, outputs, axes, dynamo=False):
    """Writes `run(model, *inputs)` with one of PyTorch's two exporters. `axes` names the sizes that may vary."""
    import torch

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            return run(self.model, *tensors)

    names = {"input_names": list(inputs), "output_names": outputs}
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes[name] for name in inputs),)}
    else:
        options = {"dynamic_axes": axes, "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(Exported().eval(), tuple(inputs.values()), path, dynamo=dynamo, **names, **options)


def distilbert(path, dynamo=False):
    import torch
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(SST2)
    inputs = {"input_ids": torch.randint(1000, (2, 9)), "attention_mask": torch.ones(2, 9, dtype=torch.int64)}
    inputs["attention_mask"][1, 5:] = 0
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    export(path, model, lambda model, ids, mask: model(ids, mask).logits, inputs, ["logits"], axes, dynamo)


def image_classifier(path, name):
    import torch
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    axes = {0: "batch", 2: "height", 3: "width"} if "resnet" in name else {0: "batch"}
    inputs = {"pixel_values": torch.randn(2, 3, 224, 224)}
    export(path, model, lambda model, pixels: model(pixels).logits, inputs, ["logits"], {"pixel_values": axes})


def whisper_encoder(path):
    import torch
    import transformers

    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": torch.randn(2, 80, 3000)}
    axes = {"input_features": {0: "batch"}}
    export(path, model, lambda model, mel: model(mel).last_hidden_state, inputs, ["last_hidden_state"], axes)


def distilgpt2(path):
    import torch
    import transformers

    def step(model, ids, mask, positions, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    parts = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    inputs = {
        "input_ids": torch.randint(1000, (2, 3)),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": torch.arange(5, 8).repeat(2, 1),
    }
    axes = {name: {0: "batch", 1: "total" if "mask" in name else "length"} for name in inputs}
    for part in parts:
        inputs[f"past_key_values.{part}"] = torch.randn(2, 12, 5, 64)
        axes[f"past_key_values.{part}"] = {0: "batch", 2: "past"}
    export(path, model, step, inputs, ["logits", *(f"present.{part}" for part in parts)], axes)


EXPORTS = {
    "distilbert": distilbert,
    "distilbert-dynamo": lambda path: distilbert(path, dynamo=True),
    "resnet50": lambda path: image_classifier(path, "microsoft/resnet-50"),
    "vit": lambda path: image_classifier(path, "google/vit-base-patch16-224"),
    "whisper": whisper_encoder,
    "distilgpt2": distilgpt2,
}


def model_file(name: str) -> Path:
    if name in DOWNLOADS:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*DOWNLOADS[name]))
    if not (FOLDER / name).exists():
        raise FileNotFoundError(f"{name} has not been exported; run make models")
    return FOLDER / name / "model.onnx"


if __name__ == "__main__":
    for name in (name for name in EXPORTS if not (FOLDER / name).exists()):
        (unfinished := FOLDER / f"{name}.unfinished").mkdir(parents=True, exist_ok=True)
        EXPORTS[name](str(unfinished / "model.onnx"))
        print(unfinished.rename(FOLDER / name), flush=True)
