"""Ensembles: models whose steps are other models."""
