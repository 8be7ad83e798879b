"""Measurements behind the docs. Run ``python -m benchmarks --help`` from the checkout."""
