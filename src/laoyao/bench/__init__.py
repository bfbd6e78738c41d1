"""`laoyao bench`: benchmarks of each stage against its fastest baseline, interleaved in one run."""
