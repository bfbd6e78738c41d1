"""Loading a model and running it, for evaluation, generation and serving."""
