"""HTTP routes, tenants, metrics, the command line and the Ray Serve wiring. Internal."""
