"""Reports on a model, and calibrates it, from summaries that the workers make of their rows."""
