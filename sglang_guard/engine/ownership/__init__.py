"""A request reads only what its own tokens imply. So far that is checked for the stores beside the KV."""
