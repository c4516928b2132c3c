"""From tile operations to thread instructions. `passes.py` lists the steps."""
