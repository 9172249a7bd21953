"""Passes over a traced graph and its weights, one to a file. Each works in place."""
