"""Tables as people save them: reading, writing, and fits for trials run elsewhere."""
