"""setup.py writes this module."""

TORCH: str
VERSION: str
