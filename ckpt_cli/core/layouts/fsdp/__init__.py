"""One torch file for each rank, of DTensors or ShardedTensors, as verl, SkyRL and accelerate save them."""
