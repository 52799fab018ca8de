"""The layers of convolutional networks. On the CPU they hand each other channels-last images."""
