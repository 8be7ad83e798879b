"""Numba kernels and entropy coding. Every compiled function of the library lives here."""
