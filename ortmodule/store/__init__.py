"""Keeps compiled graphs and traced frames in the cache, for later processes."""
