"""Levels 1 and up: Adaptive Quantization Modules (Caccia et al., 2020). ``docs/lossy.md`` has the method."""
