"""Calling kernels: scripts, tuning, the disk cache and the GPU drivers."""
