"""The importers of TensorFlow's operators."""
