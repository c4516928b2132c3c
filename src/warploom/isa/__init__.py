"""The hardware's instructions, a file per family. Each one's operands, printed text and simulated meaning sit together."""
