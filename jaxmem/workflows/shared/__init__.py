"""Stages and inputs that several workflows use."""
