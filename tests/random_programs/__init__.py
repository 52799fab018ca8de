"""Seeded random programs: `steps` lists what they are made of, `generator` writes one, and `judge` runs it."""
