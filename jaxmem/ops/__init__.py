"""Numerical kernels. Platform-specific numerics are implemented only here."""
