"""From a forward graph to a `Compiled`. `pipeline.py` lists the passes."""
