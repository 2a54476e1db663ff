"""Runs tasks as detached processes on this machine."""
