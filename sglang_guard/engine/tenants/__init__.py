"""A prefix cache for each tenant. Imported only with a tenant source."""
