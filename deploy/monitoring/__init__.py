"""Generates the dashboards and the PrometheusRule: `python -m deploy.monitoring`."""
