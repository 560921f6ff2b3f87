"""A loss, its data and its devices, checked and compiled once."""
