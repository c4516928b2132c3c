"""What a stage holds of each kind of operand, and how that becomes a product."""
