"""From a forward graph to a training graph in stages."""
