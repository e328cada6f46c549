"""Start-up: which process gets which hooks, and the proof that it has them."""
