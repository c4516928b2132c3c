"""The library's kernels, one to a file."""
