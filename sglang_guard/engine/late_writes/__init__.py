"""Held pages: decode does not reuse an ended request's pages while prefill may still write them."""
