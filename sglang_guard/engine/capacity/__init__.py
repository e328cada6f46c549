"""A worker starts only if its pool fits its context, and admits only a request that it can serve."""
