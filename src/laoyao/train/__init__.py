"""`laoyao train`: `prepare` sets up the run directory, and `supervisor` starts one `worker` process for each rank."""
