"""`inspect`: what a checkpoint holds, and whether it is sound."""
