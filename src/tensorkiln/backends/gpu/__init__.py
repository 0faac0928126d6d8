"""The GPU backend: kernels as C text, for OpenCL and CUDA."""
