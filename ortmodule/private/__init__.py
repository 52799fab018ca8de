"""Every private API of torch, under plain names."""
