"""Models and truths that the tests and the benchmarks share."""
