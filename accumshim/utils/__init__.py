"""Utilities that inspect or patch the objects of Keras and of other packages."""
