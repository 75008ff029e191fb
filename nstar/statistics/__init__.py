"""From a table of trials to results. ``docs/method.md`` states the method.

Every step works on all curves or all arms at once, so that a table costs what its rows cost,
however they are divided.
"""
