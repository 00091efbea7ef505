"""Offline datasets and replay buffers: reading, validating, writing and sampling transitions."""
