"""Any library's pytree as named leaves, and which entries make a filter."""
