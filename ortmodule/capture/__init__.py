"""From Dynamo's graph to a forward graph."""
