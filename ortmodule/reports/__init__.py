"""Records as text and files."""
