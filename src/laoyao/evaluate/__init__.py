"""`laoyao eval`: `items` encodes, `scoring` runs the model, `summary` aggregates, and `runner` stores the results."""
