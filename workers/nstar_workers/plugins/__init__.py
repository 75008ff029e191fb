"""Runs the models and tasks that plug-ins define."""
