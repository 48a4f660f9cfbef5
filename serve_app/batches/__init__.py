"""Tenants' files, and batches of requests that run from them on spare capacity."""
