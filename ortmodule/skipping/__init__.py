"""Leaves out the work whose result is zero or is never read. See docs/skipping.md."""
