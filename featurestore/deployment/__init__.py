"""Pipelines, and users' models with them, as MLflow models."""
