"""The CPU backend: kernels written as LLVM IR by Python generators, and compiled by llvmlite."""
