"""Workflows that need both inference and reduced models, such as comparing ROMs or learning a prior."""
