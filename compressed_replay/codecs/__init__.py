"""Codecs turn runs of frames into tracks of bytes and back. They know nothing of SB3."""
