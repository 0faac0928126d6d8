"""One function for each operator of MNN."""
