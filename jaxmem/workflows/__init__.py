"""One package per recipe kind, each with a `Workflow` that connects the lower layers into stages."""
