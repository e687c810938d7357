"""Converts checkpoints of torch.optim, torch.distributed.checkpoint and DeepSpeed to zerocore's, and back."""
