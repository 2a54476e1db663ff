"""Runs a shard's rows where it stands. Standard library only, Python 3.8 or later.

Imports are relative, because on a node this package is loaded alone, under the name `worker`.
"""
