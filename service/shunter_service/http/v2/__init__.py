"""The Open Inference Protocol, version 2 over HTTP. Each stored pipeline is a model."""
