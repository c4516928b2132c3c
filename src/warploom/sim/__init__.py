"""Runs a lowered kernel on the CPU, with its real addresses and lane layouts, and reports races and deadlocks."""
