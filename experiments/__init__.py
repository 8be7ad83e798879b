"""What the probes, the agents and the benchmarks share."""
