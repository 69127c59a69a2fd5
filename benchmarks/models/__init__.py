"""Public models as ONNX files, run by Shunter, ONNX Runtime and OpenVINO."""
