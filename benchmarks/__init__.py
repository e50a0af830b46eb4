"""Benchmarks of jaxmem against baseline libraries: `python -m benchmarks [NAME ...] [--json]`."""
