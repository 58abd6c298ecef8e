"""The finding, which is how every fault is reported, and the catalogue of its codes."""
