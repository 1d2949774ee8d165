"""Does a run's work: claims it, drives its graph, and calls its model and its tools."""
