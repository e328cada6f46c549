"""A forward pass reads only slots that hold what the request's own tokens imply."""
