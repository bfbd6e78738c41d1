"""`laoyao serve`: `app` routes requests to `protocols`, which submit sequences to the `scheduler`."""
