"""One function over every combination of some settings, with the results of a Python loop."""
