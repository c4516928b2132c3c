"""A tile language, compiler, simulator and GEMM library for GPU tensor cores."""
