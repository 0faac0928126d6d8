"""Of ONNX Runtime's tools for transformers, what clients need in order to run a model."""
