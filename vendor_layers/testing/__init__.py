"""Tools for proving a backend or a model right."""
