"""Data sets, their readers and their downloads."""
