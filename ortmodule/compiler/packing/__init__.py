"""Runs a padded batch on only those of its rows that something reads."""
