"""Eager execution and compiled functions: an adapter and an updater for each optimizer generation."""
