"""What stands between a worker's ranks and the network."""
