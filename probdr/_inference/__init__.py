"""Posteriors, the engines that draw them, and the check of their coverage."""
