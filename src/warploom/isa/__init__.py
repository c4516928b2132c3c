"""The hardware's instructions, a file per family. Each has its operands, printed text and simulated meaning."""
