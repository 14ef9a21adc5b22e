"""Mirrors of the cluster's nodes, namespaces and pods."""
