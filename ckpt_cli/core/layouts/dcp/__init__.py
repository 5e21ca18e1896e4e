"""torch.distributed.checkpoint, and the shards of its Hugging Face writer."""
