"""The `warploom` command: demonstrations, benchmarks and reports."""
