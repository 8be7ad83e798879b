"""The ``compressed-replay`` command."""
