"""DTensors in Dynamo's graph become this rank's tensors, and the collectives that eager would call."""
