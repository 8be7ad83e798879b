"""Codecs that are no longer written."""
