"""Hyperparameter grids and searches. Each trial is an ordinary run, and a single process writes the Optuna journal."""
