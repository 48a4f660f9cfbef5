"""The routes under /admin, which manage tenants and keys."""
