"""Built-in models, and recipes that fetch or export real ones."""
