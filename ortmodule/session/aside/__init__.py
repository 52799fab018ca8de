"""Where a graph is slower than eager, the wrapper steps aside, and Dynamo's graph runs on torch's own operators."""
