"""Runs tasks as Kubernetes Jobs."""
