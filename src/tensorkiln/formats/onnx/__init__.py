"""The ONNX format. Only the reader imports the `onnx` package; the operators' importers see plain values."""
