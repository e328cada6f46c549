"""The top layer: which hooks each process gets, and the proof that it has them."""
