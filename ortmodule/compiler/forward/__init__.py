"""Rewrites of the forward graph, before differentiation."""
