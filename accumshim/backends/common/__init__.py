"""The base classes and functions that all backends share."""
