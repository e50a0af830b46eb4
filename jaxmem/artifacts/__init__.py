"""Model exports, hub uploads, imports of GenMem's PyTorch release, and the HTML report."""
