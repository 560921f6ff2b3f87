"""Objectives, recipes, the training loop, sweeps and checkpoints."""
