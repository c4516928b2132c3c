"""The front end: an interpreter of Python source that computes what is constant and emits tile operations for the rest."""
