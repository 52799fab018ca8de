"""TorchDynamo as a front end: one wrapper's frame callback, and the corrections to what it traces."""
