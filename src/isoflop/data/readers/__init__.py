"""Turns a file of any supported format into documents."""
