"""The front end: it runs a kernel's Python source, and records the tile operations that its builtins ask for."""
