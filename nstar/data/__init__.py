"""Reads the files that people save: text, tables and images."""
