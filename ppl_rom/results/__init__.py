"""The InferenceData layout: the only package that writes or reads it."""
