"""Runs a `model.onnx` under ONNX Runtime."""
