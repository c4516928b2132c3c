"""The intermediate representation. Tile operations and thread instructions share its expressions and control flow."""
