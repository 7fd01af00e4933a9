"""Serving a build: as a pipeline, as an MLflow model, from an online store, and over HTTP."""
