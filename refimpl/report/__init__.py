"""A run as plots: one offline HTML page, or figures in a notebook."""
