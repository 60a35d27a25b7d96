"""Parsing of configs, validation against function signatures, and resolution against a dataset."""
