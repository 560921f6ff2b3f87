"""Speed beside PyTorch, and the truth of error bars. Run them with `make bench`."""
