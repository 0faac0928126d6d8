"""The TFLite format, and Circle, which extends it. The operators' importers see plain values, not the schema."""

TFLITE, CIRCLE = IDENTIFIERS = b"TFL3", b"CIR0"
"""Bytes 4 to 7 of a file."""
